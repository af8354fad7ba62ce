"""The program type of all worlds: an immutable tree of operations.

The text format lists the nodes in postfix order, using CLEVR's function names:
`scene filter_color[red] unique query_shape`.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from redcube.logic.captions import CAPTION_OPERATIONS, QUANTIFIERS
from redcube.logic.operations import QUESTION_OPERATIONS, Type
from redcube.utils.errors import RedcubeError, make_unknown_name_error

OPERATIONS = QUESTION_OPERATIONS | CAPTION_OPERATIONS
MAX_NODES = 200  # CLEVR's longest program has 25 nodes.


class Program(NamedTuple):
    op: str
    inputs: tuple["Program", ...] = ()
    attribute: str = ""
    value: str = ""

    @property
    def function(self) -> str:
        """CLEVR's name for this node, such as `filter_color`."""
        return f"{self.op}_{self.attribute}" if self.attribute else self.op

    @property
    def token(self) -> str:
        return f"{self.function}[{self.value}]" if self.value else self.function

    @property
    def question_type(self) -> str | None:
        return OPERATIONS[self.op].question_type

    @property
    def constructions(self) -> set[str]:
        """The names of the relations, selectors, quantifiers and connectives in a caption."""
        return {
            node.op if node.op in QUANTIFIERS else node.token
            for node in self.iterate_nodes()
            if node.op in CAPTION_OPERATIONS and node.op not in ("some", "the")
        }

    def iterate_nodes(self) -> Iterator["Program"]:
        """Yield all nodes in postfix order."""
        for child in self.inputs:
            yield from child.iterate_nodes()
        yield self

    def __str__(self) -> str:
        return " ".join(node.token for node in self.iterate_nodes())

    @staticmethod
    def from_function(
        function: str, inputs: Sequence["Program"] = (), value: str = ""
    ) -> "Program":
        """Build a type-checked node.

        Args:
            function: CLEVR's function name, such as `filter_color`.
            inputs: The child nodes.
            value: The literal argument, such as `red`. Empty if the function takes none.
        """
        op, attribute = _split_function_name(function)
        operation = OPERATIONS[op]
        input_types = tuple(OPERATIONS[child.op].output for child in inputs)
        if input_types != operation.inputs:
            raise RedcubeError(
                f"{function} takes inputs of types ({_format_types(operation.inputs)}), "
                f"got ({_format_types(input_types)})."
            )
        if bool(value) != operation.takes_value:
            expected = "a value" if operation.takes_value else "no value"
            raise RedcubeError(f"{function} takes {expected}, got value={value!r}.")
        if operation.values and value not in operation.values:
            raise make_unknown_name_error(f"value of {function}", value, operation.values)
        return Program(op, tuple(inputs), attribute, value)

    @staticmethod
    @lru_cache(maxsize=1 << 14)
    def parse(text: str) -> "Program":
        """Parse the postfix format that `str(program)` returns."""
        tokens = text.split()
        if len(tokens) > MAX_NODES:
            raise RedcubeError(f"A program has {len(tokens)} nodes; the limit is {MAX_NODES}.")
        stack: list[Program] = []
        for token in tokens:
            op, _ = _split_function_name(token.partition("[")[0])
            first_input_index = max(0, len(stack) - len(OPERATIONS[op].inputs))
            stack[first_input_index:] = [_intern_node(token, *stack[first_input_index:])]
        if len(stack) != 1:
            raise RedcubeError(f"The program {text!r} has {len(stack)} root nodes, expected 1.")
        return stack[0]


def _format_types(types: Sequence[Type]) -> str:
    return ", ".join(value_type.name.lower() for value_type in types)


@lru_cache(maxsize=1 << 14)
def _intern_node(token: str, *inputs: Program) -> Program:
    """Build a node through a cache, so that programs reuse their many identical subtrees."""
    function, _, value = token.removesuffix("]").partition("[")
    return Program.from_function(function, inputs, value)


@lru_cache(maxsize=1 << 10)
def _split_function_name(function: str) -> tuple[str, str]:
    op, _, attribute = (function, "", "") if function in OPERATIONS else function.partition("_")
    if op not in OPERATIONS or OPERATIONS[op].takes_attribute != bool(attribute):
        names = (
            f"{name}_<attribute>" if operation.takes_attribute else name
            for name, operation in OPERATIONS.items()
        )
        raise make_unknown_name_error("program function", function, names)
    return op, attribute
