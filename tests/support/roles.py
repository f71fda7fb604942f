import secrets

import psycopg
from psycopg.conninfo import make_conninfo


class Roles:
    """The URLs of roles on a new server. `acme` and `globex` are named after their scopes."""

    def __init__(self, superuser):
        with psycopg.connect(superuser, autocommit=True) as connection:
            for role in ("owner", "acme", "globex", "app", "worker", "stranger"):
                password = secrets.token_hex(16)
                connection.execute(f"create role {role} login password '{password}'")
                url = make_conninfo(superuser, user=role, password=password, dbname="shop")
                setattr(self, role, url)
            connection.execute("create database shop owner owner")

    def grant(self, admin):
        admin.grant("acme", scope="acme")
        admin.grant("globex", scope="globex")
        admin.grant("app", all_scopes=True)
        admin.grant("worker", worker=True)
