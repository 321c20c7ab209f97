"""`python -m validation A B` multiplies exactly what the files hold, or refuses them in one line."""

import gzip
import io
import pickle
import struct

import numpy as np
import pytest
import scipy.io
import scipy.sparse

import ozaki
from validation import plots
from validation.cli import main

REAL = np.array([[1 / 3, -250.0, 0.0], [4e-5, 5.5, -6.25]])
COMPLEX = REAL + 1j * REAL[::-1]
SQUARE = np.arange(1, 10).reshape(3, 3) ** 2 * (0.5 + 0.25j)
SMALL = [[1.5, -2.0], [300.0, 0.25]]
MATLAB_HEADER_BYTES = 128


def saved(save, *arguments, **options):
    file = io.BytesIO()
    save(file, *arguments, **options)
    return file.getvalue()


def mat(**variables):
    return saved(scipy.io.savemat, variables)


def mtx(text):
    return "%%MatrixMarket matrix " + text


def with_byte(content, offset, value):
    return content[:offset] + bytes([value]) + content[offset + 1 :]


def compact_mat(matlab_class, storage_type, *parts):
    """Returns a file with a 1 × 2 variable whose class differs from the type of its 32-bit parts."""
    flags = {"double": 6, "single": 7}[matlab_class] | (0x800 if len(parts) == 2 else 0)
    body = struct.pack("<4i4i2h4s", 6, 8, flags, 0, 5, 8, 1, 2, 1, 1, b"A")
    body += b"".join(struct.pack("<4i", storage_type, 8, *part) for part in parts)
    return mat()[:MATLAB_HEADER_BYTES] + struct.pack("<2i", 14, len(body)) + body


class Multiplied(BaseException):
    """Stops the command at its first product, and carries the left factor."""


@pytest.fixture
def command(tmp_path):
    """Writes the file, and runs the command on it and a column of the given length."""

    def run(name, content, inner=3):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        np.save(tmp_path / "b.npy", np.ones((inner, 1)))
        files = [str(tmp_path / name), str(tmp_path / "b.npy")]
        return main([*files, "--device", "cpu", "--out", str(tmp_path / "out")])

    return run


@pytest.fixture
def assert_reads(command, monkeypatch):
    def matmul(a, b, **options):
        raise Multiplied(a)

    def check(name, content, expected):
        monkeypatch.setattr(ozaki, "matmul", matmul)
        with pytest.raises(Multiplied) as stop:
            command(name, content, np.shape(expected)[1])
        np.testing.assert_array_equal(stop.value.args[0], np.asarray(expected), strict=True)

    return check


@pytest.fixture
def assert_refuses(command, tmp_path, capfd):
    def check(name, content, message):
        with pytest.raises(SystemExit, match="2"):
            command(name, content)
        output, errors = capfd.readouterr()
        (line,) = errors.splitlines()
        assert message in line.partition(str(tmp_path / name))[2]
        assert not output and not (tmp_path / "out").exists()

    return check


def test_a_text_file_is_validated_to_the_end(command, monkeypatch, capsys):
    monkeypatch.setattr(plots, "draw_all", lambda results, folder: None)
    assert command("a.csv", saved(np.savetxt, REAL, delimiter=",")) == 0
    assert "a.csv @ b.npy" in capsys.readouterr().out


READABLE = {
    "dense.npz": (saved(np.savez, A=REAL), REAL),
    "single.npz": (saved(np.savez_compressed, COMPLEX.astype("c8")), COMPLEX.astype("c8")),
    "sparse.npz": (saved(scipy.sparse.save_npz, scipy.sparse.csr_array(COMPLEX)), COMPLEX),
    "npy.dat": (saved(np.save, REAL), REAL),
    "compressed.MAT": (saved(scipy.io.savemat, {"A": COMPLEX}, do_compression=True), COMPLEX),
    "version4.mat": (saved(scipy.io.savemat, {"A": REAL}, format="4"), REAL),
    "sparse.mat": (mat(A=scipy.sparse.csc_array(REAL)), REAL),
    "compact.mat": (compact_mat("single", 5, (7, -8)), np.float32([[7, -8]])),
    "dense.mtx.gz": (gzip.compress(saved(scipy.io.mmwrite, REAL, precision=17)), REAL),
    "integer.mtx": (mtx("coordinate integer general\n% note\n1 2 2\n1 2 3\n1 2 4\n"), [[0.0, 7.0]]),
    "pattern.mtx": (mtx("coordinate pattern symmetric\n2 2 1\n2 1\n"), [[0.0, 1.0], [1.0, 0.0]]),
    "zeros.mtx": (mtx("coordinate real general\n1 2 0\n"), [[0.0, 0.0]]),
    "fortran.mtx": (mtx("array real general\r\n1 2\r\n+1.5D+02\r\n2.5-100 "), [[150, 2.5e-100]]),
    "matrix-market.txt": (mtx("coordinate real general\n1 2 1\n1 2 0.5\n"), [[0, 0.5]]),
    "savetxt.txt": (saved(np.savetxt, REAL, header="a b c", footer="end"), REAL),
    "savetxt.txt.gz": (gzip.compress(saved(np.savetxt, REAL)), REAL),
    "complex.txt": (saved(np.savetxt, COMPLEX), COMPLEX),
    "complex.csv": (saved(np.savetxt, COMPLEX, delimiter=","), COMPLEX),
    "matlab.txt": ("   1.5000000e+00  -2.0000000e+00\n   3.0000000e+02   2.5000000e-01\n", SMALL),
    "matlab-tabs.txt": ("   1.5e+00\t  -2.0e+00\t\n   3.0e+02\t   2.5e-01\t\n", SMALL),
    "writematrix.csv": ("1+2i,-0.5-1e-05i\n", [[1 + 2j, -0.5 - 1e-5j]]),
    "fort.10": (" 0.15D+01 -.2d1 0.1-100 0.1+101\n", [[1.5, -2, 1e-101, 1e100]]),
    "fort.11": ("  (1.5,-2.0)  ( 3.0D+02, 0.25)\n", [[1.5 - 2j, 300 + 0.25j]]),
    "excel.csv": ('\ufeff1.5;"-2";\r\n300;0.25;\r\n;;\r\n\r\n', SMALL),
    "double-spaced.csv": ("1.5,-2\r\r\n300,0.25\r\r\n", SMALL),
    "row.txt": ("0 1 2", [[0.0, 1.0, 2.0]]),
    "column.txt": ("1\nInf\nNaN\n", [[1], [np.inf], [np.nan]]),
    "typed.txt": ("1 2 3\n4 5 6\n", [[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]),
    "not-an-index.csv": ("0.0,1.5\n1,2.5\n", [[0, 1.5], [1, 2.5]]),
    "not-decimal-commas.csv": ("1, 5\n7, 2\n", [[1.0, 5.0], [7.0, 2.0]]),
}


@pytest.mark.parametrize("name", READABLE)
def test_a_file_reads_exactly(assert_reads, name):
    assert_reads(name, *READABLE[name])


@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.coo_array])
@pytest.mark.parametrize(
    ("symmetry", "matrix"),
    [
        ("general", COMPLEX),
        ("symmetric", SQUARE + SQUARE.T),
        ("skew-symmetric", (SQUARE - SQUARE.T).real),
        ("hermitian", SQUARE + SQUARE.conj().T),
    ],
)
def test_matrix_market_restores_the_other_triangle(assert_reads, layout, symmetry, matrix):
    assert_reads("a.mtx", saved(scipy.io.mmwrite, layout(matrix), symmetry=symmetry, precision=17), matrix)


VAST = scipy.sparse.coo_array(([1.0], ([0], [0])), shape=(10**8, 10**8))
BAD_POINTERS = {"format": "csr", "shape": (2, 3), "data": [1.0], "indices": [0], "indptr": [0, 10**6, 0]}
REFUSED = {
    "several.npz": (saved(np.savez, A=REAL, B=REAL), "2 variables ('A', 'B')"),
    "none.npz": (saved(np.savez), "holds no matrix"),
    "objects.npz": (saved(np.savez, np.full((3, 3), None)), "Object arrays"),
    "truncated.npz": (saved(np.savez, REAL)[:-30], "is damaged"),
    "pointers.npz": (saved(np.savez, **BAD_POINTERS), "is damaged"),
    "vast.npz": (saved(scipy.sparse.save_npz, VAST), "does not fit in memory"),
    "twice.npy": (saved(np.save, REAL) * 2, "more data after its first array"),
    "pickled.pkl": (pickle.dumps(REAL), "is not UTF-8 text"),
    "several.mat": (mat(A=REAL, B=REAL), "2 variables ('A', 'B')"),
    "cell.mat": (mat(A=np.full((2, 2), 1.0, object)), "the cell array 'A'"),
    "struct.mat": (mat(A={"field": REAL}), "the struct 'A'"),
    "hdf5.mat": (b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM" + bytes(512), "v7.3"),
    "empty.mat": (b"", "is not a readable MATLAB file"),
    # This byte is the type of the entries, which SciPy looks up in a table with no bounds check.
    "unknown-type.mat": (with_byte(mat(A=REAL), MATLAB_HEADER_BYTES + 48, 0), "is damaged"),
    "rounded.mat": (compact_mat("double", 5, (2**24 + 1, 0), (1, 1)), "rounds to single"),
    "empty.mtx": ("", "Matrix Market banner"),
    "no-entries.mtx": (mtx("array real general\n0 0\n"), "not shape (0, 0)"),
    "vast.mtx": (mtx(f"coordinate real general\n{10**12} {10**12} 1\n1 1 1\n"), "does not fit in memory"),
    "short.mtx": (mtx("array real symmetric\n2 2\n1\n2\n"), "2 lines of entries, but its header calls for 3"),
    "cut.mtx": (mtx("array real general\n1 2\n1\n2e"), "'2e' on line 4"),
    "comma.mtx": (mtx("array real general\n1 2\n1,5\n2,5\n"), "decimal comma"),
    "wide.mtx": (mtx("array real general\n1 2\n1 7\n2 8\n"), "2 numbers on each line"),
    "oblong.mtx": (mtx("array real symmetric\n2 3\n1\n2\n3\n"), "symmetric, but has shape (2, 3)"),
    "from-zero.mtx": (mtx("coordinate real general\n2 2 1\n0 1 3\n"), "row index 0"),
    "mirrored.mtx": (mtx("coordinate real symmetric\n2 2 2\n1 2 3\n2 1 3\n"), "both triangles"),
    "cut.mtx.gz": (gzip.compress(saved(scipy.io.mmwrite, REAL))[:-9], "not a complete gzip file"),
    "empty.txt": ("\n# nothing\n", "holds no numbers"),
    "utf-16.txt": ("1 2 3".encode("utf-16"), "is not UTF-8 text"),
    "comma-semicolon.csv": ("1,5;2,5\n", "decimal comma"),
    "comma-tab.txt": ("1,5\t2,5\n", "decimal comma"),
    "comma-space.txt": ("1,5 2,5\n", "decimal comma"),
    "comma-quoted.csv": ('"1,5","2,5"\n', "decimal comma"),
    "comma-column.csv": ("1,5\n-2,25\n", "decimal comma"),
    "thousands.csv": ("1,234.5\n2,345.5\n", "thousands separator"),
    "header.csv": ("x,y\n1.5,2.5\n", "header row"),
    "pandas.csv": (",0,1\n0,1.5,2.5\n", "header row and index column"),
    "pandas-header.csv": ("0,1\n1.5,2.5\n", "a header row on line 1"),
    "pandas-index.csv": ("0,1.5,2.5\n1,3.5,4.5\n", "an index column"),
    "sizes.txt": ("2 2\n1.5 2.5\n3.5 4.5\n", "a header row on line 1"),
    "hole.tsv": ("1\t\t2\n3\t4\t\n", "empty cell on line 1, column 2"),
    "ragged.txt": ("# note\n1 2\n3 4\n5\n6 7\n", "2 on line 2 and 1 on line 4"),
    "error-cell.csv": ("1.5,2\n#N/A,3\n4,5\n", "'#N/A' on line 2, column 1"),
    "detached.txt": ("1.5 +2.5j 3.5 -4.5j\n", "imaginary part"),
    "blocks.txt": ("1 2\n3 4\n\n5 6\n7 8\n", "several matrices, starting on lines 1, 4"),
    "octave.txt": ("# name: A\n# type: diagonal matrix\n# rows: 2\n# columns: 2\n1\n1\n", "'A' in Octave's"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_file_gets_one_line_and_nothing_is_written(assert_refuses, name):
    assert_refuses(name, *REFUSED[name])
