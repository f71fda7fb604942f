"""Fetching conda-forge's PostgreSQL into a cache."""

import asyncio
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

from stepwell_postgres.errors import LocalDatabaseError
from stepwell_postgres.local.files import locked, own_directory, reporting

# An installation has its own path compiled in, so it is marked when whole, not renamed.
COMPLETE = ".complete"


def fetch(major: int | None, oldest: int) -> Path:
    """The bin directory of that major version, or else of the newest, fetched if not cached."""
    cache = _cache()
    with reporting(f"use the cache {cache}"):
        own_directory(cache, 0o755)
        with locked(cache / "fetch.lock"):
            if cached := list(cache.glob(f"postgresql-{major or '*'}/{COMPLETE}")):
                return max(cached).parent / "bin"
            spec = f"postgresql {major}.*" if major else f"postgresql >={oldest}"
            _require("rattler")
            print(f"Fetching {spec} from conda-forge into {cache}", file=sys.stderr, flush=True)
            try:
                prefix = _install_blocking(spec, cache)
            except Exception as error:  # rattler's errors have no common base.
                raise LocalDatabaseError(
                    f"Cannot fetch {spec} from conda-forge: {error}\nCheck the network and try "
                    "again, or install PostgreSQL and set STEPWELL_POSTGRES_BIN to its programs."
                ) from error
            _make_readable(prefix)
            (prefix / COMPLETE).touch()
            return prefix / "bin"


def _require(module: str) -> None:
    try:
        import_module(module)
    except ImportError as error:
        raise LocalDatabaseError(
            f"No suitable PostgreSQL is installed, and fetching one needs {module}. "
            "Run: pip install 'stepwell[local]'"
        ) from error


def _cache() -> Path:
    _require("platformdirs")
    from platformdirs import site_cache_path, user_cache_path

    # Root's server runs as another account, which cannot enter root's home.
    return site_cache_path("stepwell") if os.geteuid() == 0 else user_cache_path("stepwell")


def _install_blocking(spec: str, cache: Path) -> Path:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        # Event loops do not nest. Otherwise this thread is better, as Ctrl-C reaches it.
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(_install_blocking, spec, cache).result()
    return asyncio.run(_install(spec, cache))


async def _install(spec: str, cache: Path) -> Path:
    from rattler import Gateway, VirtualPackage, install, solve

    # Not rattler's shared cache: installed files are hard links, and their modes get changed.
    downloads = cache / "downloads"
    _make_empty(downloads)
    records = await solve(
        ["conda-forge"],
        [spec],
        gateway=Gateway(cache_dir=downloads / "index", show_progress=True),
        virtual_packages=VirtualPackage.detect(),
    )
    version = next(record.version for record in records if record.name.normalized == "postgresql")
    prefix = cache / f"postgresql-{str(version).partition('.')[0]}"
    _make_empty(prefix)
    megabytes = sum(record.size or 0 for record in records) / 1e6
    print(f"Downloading PostgreSQL {version} ({megabytes:.0f} MB)", file=sys.stderr, flush=True)
    await install(records, prefix, cache_dir=downloads / "packages", show_progress=True)
    shutil.rmtree(downloads)
    return prefix


def _make_empty(directory: Path) -> None:
    """Make a directory, discarding what an interrupted fetch left in it."""
    if directory.exists():
        shutil.rmtree(directory)
    directory.mkdir(0o700)


def _make_readable(prefix: Path) -> None:
    """Whatever the umask, let the server's account run the programs, and only us change them."""
    for path in [*prefix.rglob("*"), prefix]:
        if not path.is_symlink():
            path.chmod(0o755 if path.stat().st_mode & 0o100 else 0o644)
