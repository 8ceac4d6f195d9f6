import pytest
from hypothesis import given
from hypothesis import strategies as st

from monarch.links.endpoint import Endpoint


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("tcp://a.b-c:1", "tcp://a.b-c:1"),
        (" TCP://a : 7/ \r\n", "tcp://a:7"),
        ("tcp!10.0.0.1:26601", "tcp://10.0.0.1:26601"),
        ("tcp![::1]:5", "tcp://[::1]:5"),
        ("node", "tcp://node:26600"),
        ("ipc:///tmp/a b", "ipc:///tmp/a b"),
        ("unix!@name", "ipc://@name"),
    ],
)
def test_addresses_as_people_write_them(written, meant):
    assert str(Endpoint.parse(written)) == meant


@pytest.mark.parametrize(
    "written", ["", "tcp://", "tcp://a:99999", "tcp://a:b", "metatls!a:1", "tcp://a;b:1", "ipc://"]
)
def test_others_are_refused_with_the_right_form(written):
    with pytest.raises(ValueError, match="tcp://HOST:PORT"):
        Endpoint.parse(written)


@given(st.text("tcpi:/![]@a1. ", max_size=16))
def test_whatever_is_accepted_prints_as_it_is_read(written):
    try:
        endpoint = Endpoint.parse(written)
    except ValueError:
        return
    assert str(Endpoint.parse(str(endpoint))) == str(endpoint).strip()
