"""Names fields after what is stored, and applies the setting `select`."""

import keyword
import re
from collections.abc import Iterable, Mapping

from dataserver_client.errors import UsageError, unknown_name
from dataserver_client.spec import DatasetSpec


def field_names(stored_names: Iterable[str], taken: Iterable[str] = ()) -> dict[str, str]:
    """Give each stored name a field's name, with `_` for what an attribute cannot hold."""
    names = dict.fromkeys(stored_names, "")
    used = set(taken)
    for stored in sorted(names, key=lambda name: not name.isidentifier()):
        name = re.sub(r"\W", "_", stored) or "_"
        name += "_" * keyword.iskeyword(name)
        while name in used:
            name += "_"
        used.add(name)
        names[stored] = name
    return names


def chosen_fields(
    spec: DatasetSpec, usual: Mapping[str, str], stored_names: Iterable[str], where: str
) -> dict[str, str]:
    """Return each field's stored name. `select` may give a stored name or a field's usual one."""
    if not spec.select:
        return dict(usual)
    plain = field_names(stored_names)
    known = {name: stored for stored, name in plain.items()} | {x: x for x in plain} | dict(usual)
    asked = spec.select.values() if isinstance(spec.select, Mapping) else spec.select
    for name in asked:
        if name not in known:
            raise UsageError(f"in {where}: {unknown_name('field', name, known)}"[:2000])
    if isinstance(spec.select, Mapping):
        return {name: known[stored] for name, stored in spec.select.items()}
    return {name: known[stored] for stored, name in field_names(asked).items()}
