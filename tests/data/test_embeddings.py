"""Files of embeddings, as people save them."""

import numpy as np
import pandas as pd
import pytest
import torch

from oodlib import benchmark, read_embeddings
from oodlib.data.embeddings import known_rows

X = np.random.default_rng(0).normal(size=(6, 11)).astype(np.float32)
NAMES = ["dog", "cat", "NA", "dog", "cat", "NA"]
FRAME = pd.DataFrame(X).add_prefix("f").assign(label=NAMES)
VECTORS = pd.DataFrame({"embedding": list(X), "label": NAMES})


def csv(folder, text, name="a.csv"):
    (path := folder / name).write_text(text, "utf-8")
    return path


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.csv", lambda p: FRAME.to_csv(p, index=False)),
        ("a.CSV", lambda p: FRAME.to_csv(p, encoding="utf-8-sig", lineterminator="\r\n")),
        ("a.csv", lambda p: FRAME[sorted(FRAME)].to_csv(p, sep=";", index=False)),
        ("a.tsv", lambda p: pd.DataFrame(X).assign(Label=NAMES).to_csv(p, sep="\t")),
        ("a.csv", lambda p: VECTORS.assign(embedding=X.tolist()).to_csv(p, index=False)),
        ("a.parquet", lambda p: FRAME.set_axis([5, 3, 9, 1, 0, 7]).to_parquet(p)),
        ("a.parquet", lambda p: VECTORS.astype({"label": "category"}).to_parquet(p)),
        ("a.csv", lambda p: FRAME.to_csv(p, sep=";", decimal=",", index=False)),
        ("a.txt", lambda p: FRAME.to_csv(p, sep="\t", encoding="utf-16", index=False)),
        ("a.csv", lambda p: p.write_text("sep=;\n" + FRAME.to_csv(sep=";", index=False))),
        ("a.csv", lambda p: p.write_text("Run,7\n\nMy data,,\n" + FRAME.to_csv(index=False))),
        ("a.csv", lambda p: p.write_text(FRAME.to_string(index=False, float_format="%.9g"))),
        ("a.csv", lambda p: FRAME.assign(filename=list("abcdef")).to_csv(p, index=False)),
        ("a.csv", lambda p: FRAME.assign(Remarks=["", "ok?", *[""] * 4]).to_csv(p, index=False)),
        ("a.csv", lambda p: FRAME.assign(Remarks="").to_csv(p, index=False)),
        ("a.parquet", lambda p: VECTORS.assign(filename=list("abcdef")).to_parquet(p)),
        ("a.npz", lambda p: np.savez(p, features=X.astype(float), labels=np.array(NAMES, "S"))),
    ],
)
def test_every_format_gives_the_same_rows(name, save, tmp_path):
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "y.npy", NAMES)
    save(tmp_path / name)
    plain = read_embeddings(tmp_path / "x.npy", labels=tmp_path / "y.npy")
    found = read_embeddings(tmp_path / name)
    assert np.array_equal(found.features, X) and len(found.ids.unique()) == 6
    assert found.ids.equal(plain.ids) and found.labels.equal(plain.labels)
    assert [found.classes[label] for label in found.labels] == NAMES


@pytest.mark.parametrize("delimiter", [",", " "])
def test_a_file_with_no_header_loses_no_row(delimiter, tmp_path):
    np.savetxt(path := tmp_path / "a.csv", np.c_[X, [0, 1, 2] * 2], delimiter=delimiter)
    with pytest.raises(ValueError, match=r"column '11'.*only whole numbers"):
        read_embeddings(path)
    found = read_embeddings(path, labels="11")
    assert np.array_equal(found.features, X) and found.labels.tolist() == [0, 1, 2] * 2
    np.save(tmp_path / "b.npy", X)
    assert read_embeddings(tmp_path / "b.npy", like=found).ids.equal(found.ids)


@pytest.mark.parametrize(
    ("text", "column"),
    [
        ("f0,f1,weight\n.1,.2,.5\n.3,.4,.6", "weight"),
        ("width,height,kind\n.1,.2,1\n.3,.4,0", "kind"),
        ("n,width,height\n7,1,5\n8,3,2", "n"),
        ("width,height,target\n1,5,1\n3,2,0", "target"),
        (",f0,f1\n5,.1,.2\n5,.3,.4", "Unnamed: 0"),
    ],
)
def test_a_column_that_may_be_a_label_or_an_id_is_asked_about(text, column, tmp_path):
    with pytest.raises(ValueError, match=f"Is the column '{column}'"):
        read_embeddings(path := csv(tmp_path, text))
    ignored, named = read_embeddings(path, ignore=column), read_embeddings(path, labels=column)
    assert ignored.features.shape == (2, 2) and ignored.ids.equal(named.ids)
    assert ignored.labels is None and len(named.labels) == 2


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("f0,f1\n.1,.2\n.3,", {}, "'f1'.*missing or infinite value in row 2"),
        ("f0,f1\n.1,1e99", {}, "'f1'.*infinite value in row 1"),
        ("f0,f1\n.1,.2\n.3,n/a", {}, "'n/a' in row 2, which is no number"),
        ("w,h\n.1,.2\n.3,n/a", {}, "'n/a' in row 2, which is no number"),
        ("f0;f1\n1,234;5,678", {}, "'1,234' in row 1, which is no number"),
        ("f0;f1\n1,25;0.5", {}, "'1,25' in row 1, which is no number"),
        ("f0,f1\n.1,.2\n.3,.4,.5\n.6,.7", {}, "Line 3 .* has 3 cells, and not 2"),
        ("f0,f1\n.1,.2\n.3,.4,.5", {}, "Line 3 .* has 3 cells, and not 2"),
        (".1\n.2,.3,.4\n.5,.6,.7", {}, "Line 1 .* has 1 cells, and not 3"),
        ('f0,f1,label\n.1,.2,"cat\n.3,.4,dog', {}, "Line 2 .* quote that is not closed"),
        ("f0,f0\n.1,.2", {}, "two columns named 'f0'"),
        ("f0,f1\n", {}, "no rows"),
        (",,\n", {}, "no rows"),
        ("", {}, "no rows"),
        ("label\ncat", {}, "no column of features"),
        ("f0,f1,label\n.1,.2,cat\n.3,.4,", {}, "Row 2 .* has no label"),
        ("f0,f1\n.1,.2", {"labels": "kind"}, "no column 'kind'"),
        ('e\n"[0.1 ... 0.2]"', {}, "cut short"),
    ],
)
def test_a_fault_is_named(text, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read_embeddings(csv(tmp_path, text), **options)


def test_a_pickle_is_not_read(tmp_path):
    np.savez(tmp_path / "a.npz", features=X, labels=np.array(NAMES, object))
    np.save(tmp_path / "a.npy", {"features": X})
    for name in ("a.npz", "a.npy"):
        with pytest.raises(ValueError, match="pickles are not read"):
            read_embeddings(tmp_path / name)


@pytest.mark.parametrize(
    ("cells", "labels", "classes"),
    [(["1.0", "10"], [1, 10], None), (["7", "007"], [1, 0], ("007", "7"))],
)
def test_a_label_is_a_number_only_if_it_is_written_as_one(cells, labels, classes, tmp_path):
    found = read_embeddings(csv(tmp_path, "f0,f1,label\n.1,.2,{}\n.3,.4,{}".format(*cells)))
    assert (found.labels.tolist(), found.classes) == (labels, classes)


def test_a_class_is_never_split_by_its_spelling(tmp_path):
    def read(*labels, **options):
        rows = (f"{n}.5,.2,{label}" for n, label in enumerate(labels))
        return read_embeddings(csv(tmp_path, "\n".join(["f0,f1,label", *rows])), **options)

    assert read("caf\xe9", "cafe\u0301", " caf\xe9").labels.tolist() == [0, 0, 0]
    assert len(read("a", "A", "C++", "C#", "B+", "B-").classes) == 6
    with pytest.raises(ValueError, match=r"'Sea lion' and 'sea_lion' of .* one class"):
        read("sea_lion", "Sea lion", "cat")
    like = read("cat", "sea_lion")
    assert read("Sea lion", "CAT", "cat", "dog", like=like).labels.tolist() == [1, 0, 0, -1]


def test_a_feature_with_no_header_is_no_index(tmp_path):
    assert read_embeddings(csv(tmp_path, ",x,y\n.1,.2,.3\n.4,.5,.6")).features.shape == (2, 3)
    assert read_embeddings(csv(tmp_path, ",x,y\n7,.2,.3\n4,.5,.6")).features.shape == (2, 2)


def test_the_logits_names_number_the_classes(tmp_path):
    found = read_embeddings(csv(tmp_path, "f0,f1,logit_dog,logit_cat,label\n.1,.2,-1,3,cat"))
    assert found.logits.tolist() == [[-1, 3]] and found.features.shape == (1, 2)
    assert (found.labels.tolist(), known_rows(found).classes) == ([1], ("dog", "cat"))


def test_a_file_is_read_like_another(tmp_path):
    first = csv(tmp_path, "id,w,h,kind\na,.5,.25,cat\nb,.1,.2,dog")
    known = read_embeddings(first, labels="kind", ignore="id")
    other = csv(tmp_path, "h,w,kind\n.25,.5,dog\n1.5,2.5,hen\n1,2,", "b.csv")
    found = read_embeddings(other, like=known)
    assert found.ids[0] == known.ids[0] and found.labels.tolist() == [1, -1, -1]
    for text, message in {"w,d\n.1,.2": "'d' in the place of 'h'", "w\n.1": "1 features"}.items():
        with pytest.raises(ValueError, match=message):
            read_embeddings(csv(tmp_path, text), like=known)


def test_a_benchmark_refuses_columns_in_another_order(tmp_path):
    texts = "w,h\n.1,.2\n.3,.4", "w,h\n.5,.6\n.7,.8", "h,w\n.1,.9\n.2,.9"
    train, test, ood = (read_embeddings(csv(tmp_path, text)) for text in texts)
    with pytest.raises(ValueError, match="'odd' has the feature 'h' in the place of 'w'"):
        benchmark(train, test, {"odd": ood})


def test_known_rows_count_once_and_have_one_class(tmp_path):
    text = "f0,f1,label\n0.0,.2,7\n.3,.4,3\n-0.0,.2,{}"
    rows = known_rows(read_embeddings(csv(tmp_path, text.format(7))))
    assert rows.classes == ("3", "7") and rows.labels.equal((rows.features[:, 0] == 0).long())
    assert len(rows) == 2 and rows.ids.equal(torch.sort(rows.ids).values)
    with pytest.raises(ValueError, match="rows 1 and 3 have the same features"):
        known_rows(read_embeddings(csv(tmp_path, text.format(3))))


def test_logits_are_put_in_the_order_of_the_first_file(tmp_path):
    known = read_embeddings(csv(tmp_path, "f0,f1,logit_dog,logit_cat,label\n.1,.2,-1,3,cat"))
    other = csv(tmp_path, "f0,f1,logit_cat,logit_dog,label\n.3,.4,5,-2,cat")
    found = read_embeddings(other, like=known)
    assert (found.logits.tolist(), found.labels.tolist()) == ([[-2, 5]], [1])
    with pytest.raises(ValueError, match="the logit 'logit_hen' in the place of 'logit_dog'"):
        read_embeddings(csv(tmp_path, "f0,f1,logit_hen,logit_cat\n.3,.4,5,-2"), like=known)


@pytest.mark.parametrize(("cells", "classes"), [("12", ("1", "2")), ("01", None)])
def test_labels_count_from_one_if_the_logits_names_say_so(cells, classes, tmp_path):
    text = "f0,f1,logit_1,logit_2,label\n.1,.2,3,-1,{}\n.3,.4,-1,3,{}".format(*cells)
    found = read_embeddings(csv(tmp_path, text))
    assert (found.labels.tolist(), found.classes) == ([0, 1], classes)


def test_a_feature_of_the_first_file_is_not_asked_about_again(tmp_path):
    known = read_embeddings(csv(tmp_path, "w,h\n.5,.25\n.1,.2"))
    found = read_embeddings(csv(tmp_path, "w,h\n3,.5\n5,.25"), like=known)
    assert found.features.tolist() == [[3, 0.5], [5, 0.25]]


def test_vectors_with_no_header_lose_no_row(tmp_path):
    found = read_embeddings(csv(tmp_path, '"[0.5, 1]"\n"[-2, 3]"'))
    assert found.features.tolist() == [[0.5, 1], [-2, 3]]


def test_a_row_of_empty_cells_is_no_row(tmp_path):
    assert len(read_embeddings(csv(tmp_path, "f0,f1\n.1,.2\n,\n.3,.4"))) == 2


@pytest.mark.parametrize("delimiter", [",", " ", "\t"])
@pytest.mark.parametrize("header", ["{}", "Made in 2024, by a script\n{}", "my features"])
def test_numpys_header_is_no_row(delimiter, header, tmp_path):
    names = delimiter.join(FRAME.columns[:-1])
    np.savetxt(path := tmp_path / "a.csv", X, delimiter=delimiter, header=header.format(names))
    found = read_embeddings(path)
    assert np.array_equal(found.features, X)
    assert found.options["columns"] == (names.split(delimiter) if "{" in header else None)


@pytest.mark.parametrize("delimiter", [",", " ", "\t"])
@pytest.mark.parametrize("footer", ["the end", "{}", "Made in 2024, by a script\n\n" * 9])
@pytest.mark.parametrize("header", ["", "my features"])
def test_numpys_footer_is_no_row(delimiter, header, footer, tmp_path):
    footer = footer.format(delimiter.join(map(str, X.mean(0))))
    np.savetxt(path := tmp_path / "a.csv", X, delimiter=delimiter, header=header, footer=footer)
    assert np.array_equal(read_embeddings(path).features, X)


def test_a_last_label_that_starts_like_a_footer_keeps_its_row(tmp_path):
    found = read_embeddings(csv(tmp_path, "label,f0,f1\ncat,.1,.2\n# 7,.3,.4\n# the end"))
    assert found.classes == ("# 7", "cat")


@pytest.mark.parametrize(("name", "save"), [("v.npy", np.save), ("v.csv", np.savetxt)])
def test_one_vector_is_one_row(name, save, tmp_path):
    np.save(tmp_path / "x.npy", X)
    save(tmp_path / name, X[0])
    for like in (None, read_embeddings(tmp_path / "x.npy")):
        assert np.array_equal(read_embeddings(tmp_path / name, like=like).features, X[:1])


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
def test_labels_keep_their_accents_and_spaces(encoding, tmp_path):
    (labels := tmp_path / "y.csv").write_text("label\ncaf\xe9 noir\nth\xe9 vert\n", encoding)
    found = read_embeddings(csv(tmp_path, "f0,f1\n.1,.2\n.3,.4"), labels=labels)
    assert found.classes == ("caf\xe9 noir", "th\xe9 vert")


def test_a_file_of_labels_is_told_to_have_a_header(tmp_path):
    with pytest.raises(ValueError, match="labels needs a header"):
        read_embeddings(csv(tmp_path, "f0,f1\n.1,.2\n.3,.4"), labels=csv(tmp_path, "a\nb", "y.csv"))
