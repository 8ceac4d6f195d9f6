import typing

from monarch.debugger.controller import DebugController
from monarch.runtime.actor import endpoints_of


def test_the_endpoint_named_list_spoils_no_annotation():
    for each in endpoints_of(DebugController).values():
        assert "return" in typing.get_type_hints(each.method)
