"""Catalogues as people and spreadsheets save them."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from skyscat import InputError, read_catalog

ROWS = [
    ["maps/first map.fits", "0.70"],
    ["b, c; d.fits", "007"],
    ["e.fits", "NA"],
    ["/survey/f.fits", 'poussière "froide" 塵'],
]


def written(folder, text):
    (folder / "catalog.csv").write_bytes(text.encode())
    return folder / "catalog.csv"


@given(
    delimiter=st.sampled_from(",;\t|"),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    mark=st.sampled_from(["", "\ufeff"]),
    header=st.sampled_from([["path", "label"], [" Path ", "LABEL\u00a0"], ["# path", "label"]]),
    above=st.sampled_from(["", "\n\n", "sep=;\n", 'Maps, by path; 12" beam\n,,\n', '"An open quote\n']),
    blank=st.sampled_from([[], [[]], [["", "", ""]]]),
    note=st.sampled_from([[], ["two\nlines"]]),
)
def test_any_way_of_saving(tmp_path_factory, delimiter, ending, quoting, mark, header, above, blank, note):
    folder, text = tmp_path_factory.mktemp("catalog"), io.StringIO()
    rows = [header + ["note"] * len(note), *blank, ROWS[0] + note, *blank, *ROWS[1:], *blank]
    csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator="\n").writerows(rows)
    catalog = read_catalog(written(folder, mark + (above + text.getvalue()).replace("\n", ending)))
    assert catalog.paths == [folder / path for path, _ in ROWS]
    assert catalog.labels == [label for _, label in ROWS]
    assert catalog.groups == catalog.masks == [None] * len(ROWS)


def test_groups_masks_and_joined_catalogues(tmp_path):
    header = "label, mask, path, group\n"
    text = header + 'e\u0301, m.fits, "a b.fits", 01\n' + header + "\u00e9,,sub\\c.fits"
    catalog = read_catalog(written(tmp_path, text))
    assert catalog.paths == [tmp_path / "a b.fits", tmp_path / "sub/c.fits"]
    assert catalog[1:] == (["\u00e9"] * 2, ["01", None], [tmp_path / "m.fits", None])


def test_all_faults_come_together(tmp_path):
    for name in ("a.fits", "b.fits", "mask.fits"):
        (tmp_path / name).touch()
    rows = [
        "a.fits,x,mask.fits:ring",
        "./a.fits,x",
        "gone.fits,x",
        "b.fits,alone,lost.fits",
        "c.fits,",
        "d,e,f,g",
    ]
    path = written(tmp_path, "\n".join(["A title", "path,label,mask", *rows]))
    with pytest.raises(InputError) as caught:
        read_catalog(path, check=True)
    assert str(caught.value).replace(f"{tmp_path}/", "").split("; ") == [
        "catalog.csv: no label: line 7",
        "more cells than the header (quote a cell that holds a separator): line 8",
        "missing files: gone.fits (line 5), lost.fits (line 6)",
        "duplicate paths: a.fits (lines 3 and 4)",
        "classes with one member: 'alone'",
    ]


def test_missing_files_are_counted_or_let_pass(tmp_path):
    path = written(tmp_path, "path,label\n" + "".join(f"{i}.fits,x\n" for i in range(500)))
    with pytest.raises(InputError, match=r"\(line 11\) and 490 more$"):
        read_catalog(path, check=True)
    assert len(read_catalog(path, check=True, skip_missing=True).paths) == 500


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "no row names the columns"),
        (b"file,class\na.fits,x", "no row names the columns path and label; the first is 'file,class'"),
        (b"path,label\n", "lists no maps"),
        (b"path,label\na.fits,x\0", "a control character: line 2"),
        (b"path,label,Label\na,b,c", "two columns named label"),
        (b'path,label\na.fits,"x\nb.fits,y\n', "line 2: a quote is not closed"),
        (b'path,label,note\na.fits,x,"good\nb.fits,y,\n', "line 2: a quote is not closed"),
        ("path,label\na.fits,é".encode("cp1252"), "UTF-8"),
        ("path,label\na.fits,x".encode("utf-16"), "UTF-8"),
    ],
)
def test_refusals_name_the_cause(tmp_path, content, cause):
    (tmp_path / "catalog.csv").write_bytes(content)
    with pytest.raises(InputError, match=f"catalog.csv: .*{cause}"):
        read_catalog(tmp_path / "catalog.csv")


def test_a_real_catalogue(data):
    catalog = read_catalog(data / "mhd/catalog.csv", check=True)
    assert (len(catalog.paths), len(set(catalog.labels)), len(set(catalog.groups))) == (48, 8, 6)
    assert (
        read_catalog(data / "mhd/catalog.csv", label=["alfven_mach", "Sonic_Mach"]).labels[6] == "1.99 0.70"
    )
    with pytest.raises(InputError, match="columns path and mach"):
        read_catalog(data / "mhd/catalog.csv", label="mach")


def test_a_file_for_each_channel(tmp_path):
    header = "path_Dust,Path_U,path_Q,path:g.Q,path:g.U,label,mask_P\n"
    catalog = read_catalog(written(tmp_path, header + "d,u,q,g1,g2,a,m\nd,u2,q2,g3,g4,b,\n"))
    d, q, u, g1, g2, m = (tmp_path / name for name in ("d", "q", "u", "g1", "g2", "m"))
    first = catalog.paths[0]
    assert (list(first), first["Dust"]) == (["Dust", "P", "g"], d)
    assert [first["P"].q, first["P"].u, first["g"].q, first["g"].u] == [q, u, g1, g2]
    assert (catalog.masks, len(catalog.files())) == ([{"P": m}, None], 11)
    assert read_catalog(written(tmp_path, "path,path_old,label\nd,q,a\n")).paths == [d]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("path_T,path_Q,label\nt,q,a", "one for Q and one for U"),
        ("path_P,path_Q,path_U,label\np,q,u,a", "the channel P"),
        ("path_A,path_B,label\nt,,a", "no path_B: line 2"),
        ("path_A,mask_B,label\nt,m,a", "mask_B belongs to none of the channels A"),
        ("path_A,mask_A,mask,label\nt,m,n,a", "both a shared mask"),
    ],
)
def test_faulty_channels(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read_catalog(written(tmp_path, text))


@pytest.mark.parametrize("space", "\u00a0\u2007\u202f")
def test_a_no_break_space_is_a_space(tmp_path, space):
    files = [tmp_path / "a b.fits", tmp_path / f"c{space}[d].fits"]
    for file in files:
        file.touch()
    text = 'path,label,group\na_b.fits,_"high,_fast",run_1\nc_[d].fits,"high, fast",run 1\n'
    catalog = read_catalog(written(tmp_path, text.replace("_", space)), check=True)
    assert catalog[:3] == (files, ["high, fast"] * 2, ["run 1"] * 2)


def test_a_long_catalogue_is_shown_in_one_line(tmp_path):
    path = written(tmp_path, "path,label\n" + "".join(f"{row}.fits,{row % 2}\n" for row in range(100)))
    assert repr(read_catalog(path)) == "<Catalog of 100 maps, labelled 0, 1>"
