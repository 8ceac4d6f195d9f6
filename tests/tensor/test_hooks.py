"""Pins what the engine relies on in torch's private API, so that a new version of torch fails here first."""

import pytest
import torch

import monarch
from monarch.tensor import api, torch_hooks

aten = torch.ops.aten


def test_a_mode_sees_operators_unless_dispatch_is_off():
    seen = []

    class Spy(torch_hooks.Mode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **kwargs or {})

    assert not hasattr(Spy.__torch_dispatch__, "__wrapped__")
    torch_hooks.push_mode(spy := Spy())
    torch_hooks.lift_on_cpu(True)
    try:
        assert torch_hooks.modes() == [spy]
        torch.ones(1)
        torch.tensor([1])
        with torch_hooks.without_dispatch():
            torch.zeros(1)
    finally:
        torch_hooks.lift_on_cpu(False)
        torch_hooks.pop_mode()
    assert seen == [aten.ones.default, aten.lift_fresh.default]
    assert torch_hooks.modes() == []


def test_a_wrapper_takes_its_layout_by_position():
    class Wrapper(torch.Tensor):
        __torch_function__ = torch_hooks.NO_TORCH_FUNCTION
        __torch_dispatch__ = classmethod(lambda *_: NotImplemented)

    tensor = torch_hooks.make_wrapper(Wrapper, (2, 3), (1, 2), 4, None, torch.cfloat, torch.strided, "cpu")
    torch_hooks.set_bits(tensor, True, False)
    assert (tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.is_conj()) == ((2, 3), (1, 2), 4, True)


def test_fake_tensors_infer_shapes_and_keep_quiet(capfd):
    def work(mode):
        with mode:
            huge = torch.ones(2**20, 2**20)
            with pytest.raises(torch_hooks.DEPENDS_ON_DATA):
                huge.nonzero()
            with pytest.raises(RuntimeError):
                huge[:2] @ huge[:2]
            return (huge @ huge).dtype

    with torch.autocast("cpu"):
        assert torch_hooks.with_fakes(work) is torch.float32
    assert capfd.readouterr().err == ""


def test_operators():
    x = torch.ones(2)
    assert torch_hooks.schema_of(aten.add_.Tensor).arguments[0].alias_info.is_write
    assert torch_hooks.kernel_of(aten.add.Tensor)(x, 2).tolist() == [3, 3]
    assert torch_hooks.is_composite(aten.flatten.using_ints)
    assert not torch_hooks.is_composite(aten.add.Tensor)
    assert torch_hooks.decompose(aten.flatten.using_ints, (torch.ones(2, 2),), {}).shape == (4,)
    assert torch_hooks.is_zero_tensor(aten._efficientzerotensor([1]))
    before = torch_hooks.version_of(x)
    assert torch_hooks.base_of(x[1:].zero_()) is x
    assert torch_hooks.version_of(x) == before + 1


def test_the_lazy_names_are_those_of_the_engine():
    assert sorted(set(monarch.__all__) - {"__version__"}) == sorted(api.__all__)
    assert all(getattr(monarch, name) is getattr(api, name) for name in api.__all__)
