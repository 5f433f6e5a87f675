"""Limits on input, set above real use. Past one, shardmill refuses before it spends memory."""

MAX_ROW_BYTES = 128 << 20
"""One line or record of a source, after decompression."""

MAX_MEMBER_BYTES = 1 << 30
"""One archive member, tensor file or whole file, after decompression."""

MAX_NESTING = 32
"""Levels of lists and objects in a value or a recipe."""

MAX_COLUMNS = 50_000
"""Columns of a source, counting the fields of nested objects."""

MAX_PIXELS = 1 << 27
"""One image, decoded or resized."""

MAX_SOUND_SECONDS = 3600

MAX_SOUND_SAMPLES = 1 << 29
"""One sound, in all its channels."""

MAX_RECIPE_BYTES = 8 << 20

BATCH_BYTES = 4 << 20
"""What one Arrow batch aims to hold. A single larger row travels alone."""


def batch_bytes(columns: int) -> int:
    """More for a wide table, since each column of a batch has a cost however few rows it has."""
    return max(
        BATCH_BYTES, min(columns << 18, 3 * BATCH_BYTES), min(columns << 15, 16 * BATCH_BYTES)
    )


TASKS_WANTED = 32
"""The fewest that a pass is cut into, unless they would be tiny."""
