import dataclasses
import inspect
import os
import sys

import pytest

from monarch.hosts import shortcuts
from tests.support import run_script


def test_equal_dataclasses_share_their_code_but_not_their_defaults(tmp_path):
    with shortcuts.compiling_methods_once(tmp_path / "cache", tmp_path / "draft"):
        first, second = (dataclasses.make_dataclass(name, [("x", int, len(name))]) for name in ("A", "Bb"))
    assert first.__init__.__code__ is second.__init__.__code__
    assert (repr(first()), repr(second()), first(2) == second(2)) == ("A(x=1)", "Bb(x=2)", False)
    assert "exec" not in vars(dataclasses)


def test_compiled_methods_are_kept_and_a_damaged_cache_is_replaced(tmp_path):
    def define(field):
        with shortcuts.compiling_methods_once(cache, tmp_path / "draft"):
            assert repr(dataclasses.make_dataclass("A", [field])(1)) == f"A({field}=1)"
        return cache.stat().st_ino

    cache = tmp_path / "cache"
    first = define("x")
    assert define("x") == first
    assert (second := define("y")) != first
    cache.write_bytes(cache.read_bytes()[:40])
    assert define("y") != second
    assert os.listdir(tmp_path) == ["cache"]


def test_paths_resolve_as_they_do_without_the_shortcut(tmp_path):
    for name in ("real", "other"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "module.py").touch()
    (tmp_path / "link").symlink_to("real")
    (tmp_path / "real/alias.py").symlink_to("../other/module.py")
    names = ["link/module.py", "link/alias.py", "link/../other/module.py", "missing/module.py", "link", "link//x.py"]
    paths = [*(f"{tmp_path}/{name}" for name in names), "/top.py", "relative.py", tmp_path / "link", b"/bytes.py"]
    expected, plain = list(map(os.path.realpath, paths)), os.path.realpath
    with shortcuts.resolving_folders_once():
        kept = os.path.realpath
        assert list(map(kept, paths)) == expected
        with pytest.raises(FileNotFoundError):
            kept(f"{tmp_path}/real/missing.py", strict=True)
    (tmp_path / "link").unlink()
    (tmp_path / "link").symlink_to("other")
    assert (os.path.realpath, kept(paths[0])) == (plain, str(tmp_path / "other/module.py"))


@pytest.mark.parametrize("allocator", ["pymalloc", "malloc"])
def test_a_fork_makes_its_objects_in_few_pages(allocator):
    script = """
        import sys
        from monarch.hosts import preloading

        imported = [bytes(200) for _ in range(100_000)]
        del imported[::100]
        if sys.argv[1:]:
            preloading.fill_holes()
        made = [bytes(200) for _ in range(1000)]
        print(len({id(each) // 4096 for each in made}))
    """
    options = {"env": {**os.environ, "PYTHONMALLOC": allocator}}
    assert int(run_script(script, **options).stdout) > 500
    assert int(run_script(script.replace("sys.argv[1:]", "True"), **options).stdout) < 150


def test_the_private_names_of_the_compiler_exist():
    import torch._dynamo

    assert callable(sys.modules["torch._dynamo.utils"].dump_compile_times)
    assert "trace_rules.clear_lru_cache()" in inspect.getsource(torch.distributed.init_process_group)
