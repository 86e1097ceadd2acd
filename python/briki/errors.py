"""The exceptions that Briki raises. Each is also the built-in one that a PyTorch script would catch."""


class Error(RuntimeError):
    """Any failure in Briki."""


class Unsupported(Error, NotImplementedError):
    """Valid, but not something that Briki does."""


class ArgumentError(Error, ValueError):
    """A bad name or value."""


class ShapeError(Error, ValueError):
    """Shapes that do not fit the op."""


class WrongTypeError(Error, TypeError):
    """A Python type or an element type that does not fit."""


class OutOfRangeError(Error, IndexError):
    """An axis, index or class out of range."""


class OutOfMemoryError(Error, MemoryError):
    """Release something and call again."""


class FileError(Error, OSError):
    """The system refused a file or a message."""


class MissingFileError(FileError, FileNotFoundError):
    """There is no file at the path."""


class FormatError(Error, ValueError):
    """A damaged or foreign file."""


class ExchangeError(Error, BufferError):
    """Memory that cannot be shared through DLPack."""
