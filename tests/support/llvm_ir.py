"""Reading the memory operations out of LLVM IR."""

import re

_FUNCTION = re.compile(r'^define [^@]*@"?(\w+).*?^}', re.DOTALL | re.MULTILINE)
_OPERATION = re.compile(r"^\s+(?:%\S+ = )?(load|store|atomicrmw|cmpxchg|fence) (.*)", re.MULTILINE)
_ORDERING = re.compile(r"\b(monotonic|acquire|release|acq_rel|seq_cst)\b")


def operations(ir, function):
    """Such as "load acquire" or "store plain", in the order of the text."""
    mangled = re.compile(rf"\d{function}(_[0-9a-f]{{12}})?B\d")
    body = next(x[0] for x in _FUNCTION.finditer(ir) if mangled.search(x[1]))
    found = []
    for operation, operands in _OPERATION.findall(body):
        assert "syncscope" not in operands, "that orders nothing between processes"
        if "%retptr" not in operands:
            found.append(f"{operation} {(_ORDERING.findall(operands) or ['plain'])[0]}")
    return found
