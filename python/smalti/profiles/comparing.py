"""`compare`: puts a profile's measured times beside the predicted ones."""

import collections
import functools
import os
import re

from smalti.profiles.comparisons import ProfileComparison, ProfiledWork
from smalti.profiles.predicting import OpPredictor, quiet_estimate
from smalti.profiles.reading import read_profile
from smalti.profiles.records import Profile, ProfileError
from smalti.targets import TARGETS, System, Target, get_system

_NOTABLE_STRETCH = 0.01


def compare(
    profile: Profile | str | os.PathLike[str],
    fn: object = None,
    /,
    *args: object,
    target: str | os.PathLike[str] | Target | System | None = None,
    module: str | None = None,
    **kwargs: object,
) -> ProfileComparison:
    """Compares the times in a TPU profile with smalti's predictions, by kernel, op and scope.

    Ops are predicted from the profile's own HLO.

    Args:
        profile: A `Profile`, or a path for `read_profile`.
        fn, args, kwargs: The program that was profiled, as `smalti.estimate` takes it. The total and the scopes are
            then its estimate's, and so are kernels whose code the profile lacks.
        target: By default, the chip that the profile names. A .trace.json.gz names none.
        module: Compares only this module of the profile, such as "jit_step". With `fn`, the default is the module that
            has its name, or else the slowest.

    Raises:
        ProfileError: If the profile cannot be read, the chip is unknown, or there is no such module.
    """
    if fn is None and (args or kwargs):
        raise TypeError(f"compare got {'arguments' if args else repr(next(iter(kwargs)))}, but no program to take them")
    profile = profile if isinstance(profile, Profile) else read_profile(profile)
    system = _system_of(profile, target)
    ops, notes = list(profile.ops), list(profile.notes)
    if fn is not None or module is not None:
        module = _module_of(profile, module, getattr(fn, "__name__", ""))
        ops = [op for op in ops if op.module == module]
        if others := sorted({op.module for op in profile.ops} - {module}):
            notes.append(f"only the module {module} is compared, and not {', '.join(others)}")
    if any(abs(op.seconds - op.device_seconds) > _NOTABLE_STRETCH * profile.seconds / len(ops) for op in ops):
        notes.append("times are by the device's own clock; the profile's events are stretched to fit the host's")
    predictor = OpPredictor(ops, profile.modules, system)
    estimate = None if fn is None else functools.partial(quiet_estimate, fn, *args, **kwargs)
    return ProfileComparison(ProfiledWork(profile, module, ops, predictor, estimate, notes), system)


def _system_of(profile: Profile, target: str | os.PathLike[str] | Target | System | None) -> System:
    """Returns the system to predict for. A profile of one chip cannot be compared with another."""

    def plain(kind: str) -> str:
        return re.sub(r"tpu|[ v]", "", kind.lower())

    kind = plain(profile.device_kind or "")
    named = next((chip for chip in TARGETS.values() if kind in (plain(chip.device_kind), plain(chip.name))), None)
    if target is None:
        if named is None:
            what = f"is from a {profile.device_kind}, which smalti does not know" if kind else "does not name its chip"
            raise ProfileError(f"{profile.path} {what}: give one of {', '.join(TARGETS)} as the target")
        return System(named)
    system = get_system(target)
    if not isinstance(chip := system.chip, Target):
        raise ProfileError(f"{profile.path} is from a TPU, and the target {chip.name} is a GPU")
    if named and chip.device_kind != named.device_kind:
        raise ProfileError(f"{profile.path} is from a {named.name}, and the target {chip.name} is another chip")
    return system


def _module_of(profile: Profile, wanted: str | None, function_name: str) -> str:
    """Returns the slowest of the modules that have the name that is wanted, or that JAX gives the function."""
    seconds = collections.defaultdict[str, float](float)
    for op in profile.ops:
        seconds[op.module] += op.seconds
    name = wanted or re.sub(r"\W", "_", f"jit_{function_name}")
    matches = [module for module in seconds if name in (module, module.partition("(")[0])]
    if wanted is not None and not matches:
        raise ProfileError(f"{profile.path} has no module {wanted!r}; it has {', '.join(seconds) or 'no named ones'}")
    return max(matches or seconds, key=seconds.__getitem__)
