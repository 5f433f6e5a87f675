"""Image and sound files, from their bytes to arrays. The libraries load on first use."""


class BadMedia(Exception):
    """Reads on from the value, as in `is cut off`. A second line is advice."""


CUT_OFF = "is cut off\nFetch the file again"
EMPTY = "is empty\nFetch the file again"
