"""The frame size: the width and height of a dataset's images."""

import re
from typing import Annotated, Any, NamedTuple, Self

from pydantic import PlainSerializer, PlainValidator


class FrameSize(NamedTuple):
    """An image size in pixels."""

    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width} × {self.height} px"

    @property
    def pixel_count(self) -> int:
        return self.width * self.height

    @property
    def recipe_value(self) -> int | str:
        """The serialized form: the side of a square frame, and otherwise "WxH"."""
        return self.width if self.width == self.height else f"{self.width}x{self.height}"

    @classmethod
    def parse(cls, value: Any) -> Self:
        """Parse a frame size.

        Args:
            value: The side of a square, a string "WxH", or a (width, height) pair.

        Returns:
            The frame size.

        Raises:
            ValueError: `value` has none of these forms.
        """
        text = "x".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        match = re.fullmatch(r"(\d{1,9})(?:\s*[xX×]\s*(\d{1,9}))?", text.strip())
        if not match:
            raise ValueError("give a side or a width and a height in pixels, such as 384 or 320x480")
        return cls(int(match[1]), int(match[2] or match[1]))


FrameSizeField = Annotated[
    FrameSize,
    PlainValidator(FrameSize.parse, json_schema_input_type=int | str | tuple[int, int]),
    PlainSerializer(lambda frame: frame.recipe_value, return_type=int | str),
]
"""The type of a recipe field that holds a frame size."""
