"""What a function's code does with names, that of the functions inside it included."""

import dis
import re
import weakref
from itertools import pairwise
from types import CodeType
from typing import NamedTuple

_BY_TEXT = frozenset({"globals", "eval", "exec", "modules", "get_type_hints"})
_SETS_BY_TEXT = frozenset({"globals", "setattr", "hasattr", "exec"})
_UNPICKLERS = frozenset({"pickle", "cloudpickle", "dill", "joblib", "torch", "shelve"})
_SEEDERS = ("seed", "manual_seed", "setstate", "set_state")
_READS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")


class Names(NamedTuple):
    globals: tuple[str, ...]  # that it reads or assigns
    assigned: frozenset[str]  # globals, attributes and variables of a closure
    in_text: tuple[str, ...]  # words in its strings that it may look up as globals
    reads_any: bool  # it may look up globals by names that it computes
    assigns_any: bool
    lists_subclasses: bool
    unpickles: bool  # so it may need any class of the script
    reseeds: bool  # a generator other than those of the modules named `random`
    touches_process: bool  # it may change the environment or the directory


_known = weakref.WeakKeyDictionary[CodeType, Names]()


def _with_inner(code: CodeType) -> list[CodeType]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [code, *(found for each in inner for found in _with_inner(each))]


def names_of(code: CodeType) -> Names:
    if found := _known.get(code):
        return found
    codes = _with_inner(code)
    steps = [(step.opname, step.argval) for each in codes for step in dis.get_instructions(each)]
    used = {name for each in codes for name in each.co_names}
    # The body of a class inside the function reads globals with LOAD_NAME.
    read = [name for step, name in steps if step.endswith("_GLOBAL") or step == "LOAD_NAME"]
    stores = ("STORE_GLOBAL", "STORE_ATTR", "STORE_DEREF")
    # pandas' `query` and `eval` mark a variable with @.
    reads_any = not _BY_TEXT.isdisjoint({*read, *used - {"eval", "exec"}})
    word = r"[^\W\d]\w*" if reads_any else r"(?<=@)\w+" if used & {"query", "eval"} else None
    texts = [text for each in codes for text in each.co_consts if isinstance(text, str)]
    attributes = [(was[1], now[1]) for was, now in pairwise(steps) if now[0] in _READS_ATTRIBUTE]
    found = _known[code] = Names(
        tuple(dict.fromkeys(read)),
        frozenset(name for step, name in steps if step in stores),
        tuple(dict.fromkeys(re.findall(word, " ".join(texts)))) if word else (),
        reads_any,
        not _SETS_BY_TEXT.isdisjoint(read),
        "__subclasses__" in used,
        "read_pickle" in used or bool(used & _UNPICKLERS and used & {"load", "loads", "open"}),
        any(owner != "random" and name in _SEEDERS for owner, name in attributes),
        not used.isdisjoint({"environ", "chdir", "load_dotenv"}),
    )
    return found
