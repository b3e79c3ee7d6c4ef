"""The one reader of the text tables that users bring, as spreadsheets and scripts save them."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

#: The number of a row's first line, and its cells.
Row = tuple[int, list[str]]
#: What Excel and Notepad save. Among more code pages, a short file's would be only a guess.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_GAP = re.compile(r"(?<=\S) {2,}(?=\S)")
_SPACES_AFTER_QUOTE = re.compile(r'" +(?=[,;\t\r\n]|$)')
csv.field_size_limit(2**24)  # a cell may hold a whole vector


def rows(path: Path, delimiters: str = ",;\t") -> Iterator[Row]:
    """Yield the rows that are not empty. Cells are parted by one of ``delimiters``, or aligned."""
    import charset_normalizer
    import clevercsv  # slow to import, and a guard on images does without it

    text = charset_normalizer.from_path(path, cp_isolation=_ENCODINGS, threshold=1).best()
    if text is None:
        raise ValueError(f"{path} is not a table in plain text. Save it as CSV UTF-8.")
    with path.open(encoding=text.encoding.replace("utf_8", "utf_8_sig"), newline="") as file:
        sample = list(islice((x for x in file if x.strip() and not x.startswith("# ")), 12))
        dialect = clevercsv.Detector().detect("".join(sample).replace("\0", ""), list(delimiters))
        delimiter = dialect.delimiter if dialect else ""
        file.seek(0)
        lines = (_SPACES_AFTER_QUOTE.sub('"', line) for line in file)
        if not delimiter and sum(bool(_GAP.search(line)) for line in sample) > len(sample) / 2:
            delimiter, lines = "\t", (_GAP.sub("\t", line) for line in lines)
        reader = csv.reader(lines, delimiter=delimiter or ",", skipinitialspace=True, strict=True)
        line = 1
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise ValueError(
                f"Line {line} of {path} has a quote that is not closed at the end of its cell."
            ) from error
