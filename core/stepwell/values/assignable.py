"""Whether a child's result can go into a field, told before the child runs."""

from stepwell.values.containers import Anything, Entries, Fixed, Items
from stepwell.values.custom import Opaque
from stepwell.values.records import Record
from stepwell.values.scalars import FLOAT, INT, NONE, STR, Choice, PathText
from stepwell.values.shape import Misfit, Shape, each
from stepwell.values.unions import OneOf, without_none

_A_PATH = Opaque("a path", STR)
"""What the descriptor of a path is read as."""


def assignable(source: Shape, target: Shape, assumed: frozenset[object] = frozenset()) -> bool:
    """False if values of `source` would be refused, or read as another type.

    `Any` and `None` get the benefit of the doubt: the value itself is checked when it arrives.
    """
    if source is NONE:
        return type(None) in target.kinds
    source, target = without_none(source), without_none(target)
    source, target = (_A_PATH if isinstance(s, PathText) else s for s in (source, target))
    if source is target or (source, target) in assumed:
        return True
    assumed |= {(source, target)}

    def all_fit(*pairs: tuple[Shape, Shape]) -> bool:
        return all(assignable(*pair, assumed) for pair in pairs)

    match source, target:
        case (Anything(), _) | (_, Anything()):
            return True
        case OneOf(), OneOf():
            members = source.members.items()
            return all(
                tag in target.members and all_fit((m, target.members[tag])) for tag, m in members
            )
        case _, OneOf():
            return any(all_fit((source, member)) for member in target.untagged(source.kinds))
        case Choice(), _ if isinstance(target, Choice) or target in (STR, INT):
            try:
                each(target.check, map(source.encode, source.values))
            except Misfit:
                return False
            return True
        case Items(), Items():
            return all_fit((source.item, target.item))
        case Fixed(), Fixed() if len(source.items) == len(target.items):
            return all_fit(*zip(source.items, target.items, strict=True))
        case Entries(), Entries():
            return all_fit((source.key, target.key), (source.value, target.value))
        case Opaque(), Opaque():
            return all_fit((source.stored, target.stored))
        case Record(), Record():
            required = target.fields.keys() - target.optional - target.defaults.keys()
            return required <= source.fields.keys() and all(
                all_fit((shape, target.fields[name])) if name in target.fields else target.open
                for name, shape in source.fields.items()
            )
    return source is INT and target is FLOAT
