import pytest

MODES = {
    "compiled": {"compiled": True, "lowered": False},
    "compiled-lowered": {"compiled": True},
    "numpy-lowered": {"compiled": False},
    "checked": {"lowered": False, "checks": True},
}


@pytest.fixture(params=MODES.values(), ids=MODES)
def mode(request):
    """Options of `smalti.interpret`."""
    return request.param


@pytest.fixture(params=[{}, *list(MODES.values())[:3]], ids=["default", *list(MODES)[:3]])
def unchecked(request):
    return request.param
