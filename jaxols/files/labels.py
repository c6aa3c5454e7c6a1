"""Labels that look the same, made the same."""

import unicodedata
from collections.abc import Callable, Sequence

import pyarrow as pa
import pyarrow.compute as pc


def is_text(kind: pa.DataType) -> bool:
    return is_text(kind.value_type) if pa.types.is_dictionary(kind) else kind in (pa.string(), pa.large_string())


def composed(text: str) -> str:
    """Unicode can spell é as one character or as two."""
    return unicodedata.normalize("NFC", text)


def normalised(labels: pa.Array, absent: Sequence[str]) -> pa.Array:
    """Composed, and with nulls for those that are absent."""
    distinct = labels.dictionary if pa.types.is_dictionary(labels.type) else labels
    if not absent and not pc.string_is_ascii(distinct).false_count:
        return labels
    return mapped(labels, lambda label: None if label in absent else composed(label))


def mapped(labels: pa.Array, function: Callable[[str], str | None]) -> pa.Array:
    """The function is called once for each distinct label. A category keeps its order."""
    old = labels.dictionary_encode()
    new = pa.array(list(map(function, old.dictionary.to_pylist())), old.dictionary.type)
    if not pa.types.is_dictionary(labels.type):
        return new.take(old.indices)
    new = new.dictionary_encode()
    return pa.DictionaryArray.from_arrays(new.indices.take(old.indices), new.dictionary, ordered=old.type.ordered)
