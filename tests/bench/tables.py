"""Tables as the manual writes them."""


def markdown(header, rows):
    lines = ["| " + " | ".join(map(str, cells)) + " |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]]).replace("|  ", "| ")
