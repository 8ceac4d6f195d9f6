import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from monarch.actor import Extent, Point, ValueMesh

extents = st.lists(st.integers(1, 4), max_size=4).map(lambda sizes: Extent("abcd"[: len(sizes)], sizes))


def numbered(extent):
    return ValueMesh.of(extent, range(extent.nelements))


@given(extents, st.data())
def test_slicing_twice_agrees_with_numpy(extent, data):
    mesh, array = numbered(extent), np.arange(extent.nelements).reshape(extent.sizes)
    for _ in range(2):
        indices = {}
        for label, size in mesh.sizes.items():
            rising = st.slices(size).filter(lambda each, size=size: (each.step or 1) > 0 and range(size)[each])
            indices[label] = data.draw(st.integers(0, size - 1) | rising)
        mesh, array = mesh.slice(**indices), np.asarray(array[tuple(indices.values())])
        assert mesh.values() == array.flatten().tolist()
        assert mesh.extent.sizes == list(array.shape)


@given(extents)
def test_each_point_addresses_its_value(extent):
    mesh = numbered(extent)
    for point, value in mesh:
        assert point.rank == value == mesh.item(**point) == mesh[point.rank] == mesh.get(point.rank)


@given(st.integers(1, 5), st.integers(1, 5))
def test_split_undoes_flatten(rows, columns):
    mesh = numbered(Extent(["x", "y"], [rows, columns]))
    again = mesh.flatten("all").split(all=("x", "y"), y=columns)
    assert list(again) == list(mesh)


@pytest.mark.parametrize(
    ("operation", "error"),
    [
        (lambda mesh: mesh.slice(x=2), IndexError),
        (lambda mesh: mesh.slice(x=-1), IndexError),
        (lambda mesh: mesh.slice(z=0), TypeError),
        (lambda mesh: mesh.slice(x=[0, 1]), TypeError),
        (lambda mesh: mesh.slice(x=slice(1, 1)), ValueError),
        (lambda mesh: mesh.slice(x=slice(None, None, -1)), ValueError),
        (lambda mesh: mesh.slice(y=0).flatten("all"), ValueError),
        (lambda mesh: mesh.split(y=("a", "b"), b=3), ValueError),
        (lambda mesh: mesh.split(y=("a", "b")), ValueError),
        (lambda mesh: mesh.split(y="ab"), ValueError),
        (lambda mesh: mesh.split(y=("a", "b"), b=2, c=2), ValueError),
        (lambda mesh: mesh.rename(y="x"), ValueError),
        (lambda mesh: mesh.size("z"), KeyError),
        (lambda mesh: mesh.item(x=0), KeyError),
        (lambda mesh: mesh.get(8), ValueError),
    ],
)
def test_bad_operations_are_refused(operation, error):
    with pytest.raises(error):
        operation(numbered(Extent(["x", "y"], [2, 4])))


def test_points_print_compare_and_pickle():
    point = Point(1, Extent(["hosts", "gpus"], [1, 2]))
    assert repr(point) == "{'hosts': 0/1, 'gpus': 1/2}"
    assert repr(point.extent) == "{hosts: 1, gpus: 2}"
    assert point != dict(point) == {"hosts": 0, "gpus": 1}
    assert {pickle.loads(pickle.dumps(point))} == {point}


def test_values_are_text_in_the_html_table():
    html = ValueMesh.of(Extent(["<i>"], [1]), ["<script>"])._repr_html_()
    assert "&lt;script&gt;" in html
    assert "<script>" not in html
    assert "<i>" not in html
