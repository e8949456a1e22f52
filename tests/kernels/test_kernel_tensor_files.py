"""Tensor files: their formats, where they are looked for, and what is never loaded."""

import functools
import http.server
import sys
import threading

import numpy
import pytest
import torch
from kernel_files import dataset, definition, entry, file
from safetensors.torch import save_file

X = torch.arange(4 * 64.0).reshape(4, 64)
SEES_X = """
@kernel("op", factory=True)
def sees_x(x):
    assert torch.equal(x.float(), torch.arange(4 * 64.0).reshape(4, 64))
    return lambda x: x * 2
"""
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1024\n"


def save(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({"x": X}, path)


def test_every_format_gives_the_same_tensor(repo):
    save_file({"first": X + 1, "wanted": X, "x": X.clone()}, "many.safetensors")
    numpy.save("plain.npy", X.numpy())
    numpy.save("foreign.npy", numpy.asfortranarray(X.numpy().astype(">f4")))
    numpy.savez_compressed("many.npz", first=X.numpy() + 1, wanted=X.numpy())
    numpy.savez("one.npz", X.numpy())
    torch.save(X.t().contiguous().t(), "plain.pt")
    torch.save({"first": X + 1, "wanted": torch.nn.Parameter(X)}, "many.pt")
    files = [
        file("many.safetensors", tensor_key="wanted"),
        file("many.safetensors"),
        *(file(name, "numpy_npy") for name in ("plain.npy", "foreign.npy", "one.npz")),
        file("many.npz", "numpy_npy", tensor_key="wanted"),
        file("plain.pt", "pytorch_pt"),
        file("many.pt", "pytorch_pt", tensor_key="wanted"),
    ]
    repo.simple(SEES_X, *(entry(x=each) for each in files)).check("-k", "sees_x").assert_passed(len(files))


def test_bfloat16_is_read_from_the_raw_bytes_that_numpy_stores(repo):
    numpy.save("x.npy", X.bfloat16().view(torch.int16).numpy().view("V2"))
    repo.simple(SEES_X, entry(x=file("x.npy", "numpy_npy")), dtype="bfloat16").check().assert_passed(2)


def test_a_missing_or_damaged_file_spoils_only_its_own_items(repo):
    class Touches:
        def __reduce__(self):
            return open, (str(repo.path / "touched"), "w")

    save(repo.path / "good")
    torch.save({"x": Touches()}, "code.pt")
    numpy.save("code.npy", numpy.array([Touches()]), allow_pickle=True)
    torch.save(X[:2], "short.pt")
    repo.write("pointer", LFS_POINTER)
    (repo.path / "cut").write_bytes((repo.path / "good").read_bytes()[:-10])
    faults = [
        (file("absent"), "--energybench-data-root"),
        (file("s3://bucket/x"), "only http, https and file"),
        (file("code.pt", "pytorch_pt"), "never loaded"),
        (file("code.npy", "numpy_npy"), "never loaded"),
        (file("short.pt", "pytorch_pt"), "has the shape [2, 64]"),
        (file("cut"), "cannot be read as safetensors"),
        (file("good", "numpy_npy"), "cannot be read as numpy_npy"),
        (file("good", tensor_key="X"), "Did you mean 'x'?"),
        *((file("pointer", kind), "Git LFS pointer") for kind in ("safetensors", "numpy_npy", "pytorch_pt")),
    ]
    run = repo.simple("", *(entry(x=each) for each, _ in faults), entry(x=file("good"))).check()
    for at, (_, words) in enumerate(faults):
        run.assert_failed(run.ids[at], words, outcome="error" if at < 2 else "failed")
        assert ".py:" not in run.text(run.ids[at]), "a traceback"
    assert run.outcome(run.ids[-1]) == "passed"
    assert not (repo.path / "touched").exists()


def test_relative_paths_start_at_the_file_and_then_at_the_root(repo):
    save(repo.path / "sets/beside")
    save_file({"x": X + 1}, "beside")
    save(repo.path / "blob/At Root")
    paths = ["beside", "./blob/At Root", "blob\\at root", "../blob/At Root", (repo.path / "blob/At Root").as_uri()]
    repo.write("op.json", definition())
    repo.write("sets/data.json", dataset(*(entry(x=file(path)) for path in paths)))
    repo.kernels(SEES_X)
    repo.check("-k", "sees_x").assert_passed(len(paths))


def test_the_data_root_mends_paths_from_another_machine(repo):
    save(repo.path / "copy/evals/a")
    save_file({"x": X + 1}, "copy/a")
    save(repo.path / "copy/b")
    repo.simple(SEES_X, *(entry(x=file(path)) for path in ("/Upload/evals/a", "/Upload/evals/b", "D:\\evals\\a")))
    assert set(repo.check().outcomes.values()) == {"error"}
    repo.check("--energybench-data-root=copy").assert_passed(6)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves tmp_path on loopback, and lists the paths that were asked for."""
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *args): ...

        def do_GET(self):
            asked.append(self.path)
            if self.path != "/cut":
                return super().do_GET()
            self.send_response(200)
            self.send_header("Content-Length", "100")
            self.end_headers()
            return self.wfile.write(b"short")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{running.server_port}", asked
        running.shutdown()


def test_uris_are_fetched_once_and_before_any_item_runs(repo, server, tmp_path):
    url, asked = server
    save(tmp_path / "first")
    save(tmp_path / "the last")
    source = f"""
        import pathlib
        @kernel("op")
        def double(x):
            assert list(pathlib.Path({str(tmp_path)!r}).glob("cache/**/*the_last"))
            return x * 2
    """
    repo.simple(source, *(entry(x=file(f"{url}/{name}")) for name in ("first", "absent", "cut", "the last")))
    repo.collect()
    assert asked == []
    for _ in range(2):
        run = repo.check("-k", "double")
        assert list(run.outcomes.values()) == ["passed", "error", "error", "passed"]
    assert "404" in run.text(run.ids[1])
    assert "95 bytes early" in run.text(run.ids[2])
    assert asked == ["/first", "/absent", "/cut", "/the%20last", "/absent", "/cut"]


def test_a_download_has_a_limit_and_its_url_is_shown_shown_location(repo, server, tmp_path, monkeypatch):
    monkeypatch.setattr("pytest_energybench.kernels.formats.locations.MOST_DOWNLOAD_BYTES", 50)
    url, _ = server
    save(tmp_path / "large")
    paths = [f"{url}/large", f"{url}/absent?sig=hunter2", url.replace("//", "//me:hunter2@") + "/large"]
    run = repo.simple("", *(entry(x=file(path)) for path in paths)).check()
    assert list(run.outcomes.values()) == ["error"] * 3
    assert "over the limit" in run.text(run.ids[0])
    assert "hunter2" not in str(run.texts)
    assert not list(tmp_path.glob("cache/**/*large"))


def test_collection_loads_no_tensor_and_not_even_torch(repo):
    save(repo.path / "x")
    torch.save(X, "x.pt")
    repo.simple("", entry(x=file("x")), entry(x=file("x.pt", "pytorch_pt")))
    repo.write("conftest.py", "from pytest_energybench import kernel\nsame = kernel('op')(lambda x: x)")
    script = "import pytest, sys; pytest.main(['--energybench', '--co', '-q']); print('torch' in sys.modules)"
    result = repo.pytester.run(sys.executable, "-c", script)
    result.stdout.fnmatch_lines(["4 tests collected*", "False"])
