"""Stops a user's code in a worker when it needs something that could not be copied."""

from typing import Any, NoReturn

DROP_IN = "dataserver_client.torch.DataLoader, whose workers are forked from the trainer"

# Datasets often catch everything and return another record, so a refusal is also noted here.
refusals: list[str] = []


class Refused(BaseException):
    """This is not an Exception, so that the user's code is unlikely to catch it."""


def refuse(message: str) -> NoReturn:
    refusals.append(message)
    raise Refused(message)


class Missing:
    """Stands for a global that was not copied. Any use of it is refused."""

    def __init__(self, message: str) -> None:
        object.__setattr__(self, "message", message)

    def __getattribute__(self, name: str) -> NoReturn:
        if name.startswith("__") and name != "__class__":  # as ABCMeta asks of class attributes
            raise AttributeError(name)
        _refuse_use(self)


def _refuse_use(missing: Missing, *arguments: Any, **options: Any) -> NoReturn:
    refuse(object.__getattribute__(missing, "message"))


_USES = (
    "setattr delattr call bool len iter next contains getitem setitem delitem enter "
    "exit eq ne lt le gt ge hash str repr format bytes fspath int float index neg abs buffer"
)
_OPERATORS = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
for _name in (*_USES.split(), *(side + x for x in _OPERATORS.split() for side in ("", "r"))):
    setattr(Missing, f"__{_name}__", _refuse_use)
