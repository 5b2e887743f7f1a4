"""What a config inherits from a stored model, and how the keys that the user gives replace it."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from moediff.config.section import Section, section_schema, validate
from moediff.errors import UserError
from moediff.families.base.family import Family
from moediff.families.base.recipe_model import RecipeModel
from moediff.families.base.stored import StoredModel, Usage
from moediff.families.registry import family_name, find_family

Sections = Mapping[str, Mapping[str, Any] | None]
# These keys of `model` are not compared with the stored model's, as they add nothing to the architecture.
NOT_ARCHITECTURE = ("preset", "kernel")


def given_keys(config: Any, section: str) -> dict[str, Any]:
    """The keys of a section that the user has written, without defaults."""
    given = getattr(config, section, None)
    if isinstance(given, BaseModel):
        return given.model_dump(exclude_unset=True)
    if not isinstance(given, Mapping | None):
        raise UserError(f"{section} is a section and takes keys, not the value {given!r}.")
    return dict(given or {})


def inherited_network(
    config: Any, given: dict[str, Any], stored: StoredModel | None, is_resumed: bool
) -> tuple[Family, Section]:
    """The network, and the `model` section that describes it."""
    given = dict(given)
    name = given.pop("family", None) or config.family
    if stored and isinstance(stored.network, RecipeModel):
        raise UserError(
            f"init_from {stored.origin} holds the model of a recipe. Set recipe={stored.network.recipe_path}."
        )
    if name is None and stored is None:
        raise UserError("model.family is required, unless init_from names a stored model.")
    family = find_family(str(name)) if name else type(stored.network)  # type: ignore[union-attr]

    def checked(keys: Mapping[str, Any]) -> Any:
        return validate(section_schema("model", family.schema()), {"model": keys}).model

    if stored is None:
        network = family.from_settings(settings := checked(given))
        return network.with_arguments(**extra) if (extra := config.network_arguments()) else network, settings

    require_family(stored, family)
    if given.get("preset"):  # A preset expands into keys, which also replace the stored ones.
        given = checked(given).model_dump(exclude_unset=True)
    old = stored.network.model_keys()
    keys = _merged(old, given)
    # The engine refuses any change to a resumed run, with a message of its own.
    if not is_resumed and family.changeable_keys is not None:
        _require_fit(stored, old, keys, family.changeable_keys)
    settings = checked(keys)
    return stored.network.with_settings(settings), settings


def _merged(old: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Merge key by key, also in inner sections. A section with another `router` inherits nothing."""
    # The settings of one class would not suit another, and RoPE's size means nothing without it.
    changed = [name for name in given if given[name] != old.get(name)]
    replaced = {f"{name}_{detail}" for name in changed for detail in ("settings", "input_size")}
    merged = {name: value for name, value in old.items() if name not in replaced} | dict(given)
    for name, section in given.items():
        before = old.get(name)
        is_section = isinstance(section, Mapping) and isinstance(before, Mapping)
        if is_section and section.get("router", before.get("router")) == before.get("router"):  # type: ignore[union-attr]
            merged[name] = _merged(before, section)  # type: ignore[arg-type]
    return merged


def require_family(stored: StoredModel, family: type[Family]) -> None:
    if type(stored.network) is not family:
        wanted = getattr(family, "title", family.__name__)
        raise UserError(f"init_from {stored.origin} holds a {stored.network.class_name}, not a {wanted}.")


def _require_fit(
    stored: StoredModel, old: Mapping[str, Any], new: Mapping[str, Any], changeable: Sequence[str]
) -> None:
    changes = {
        key: f"model.{key} was {old[key]} and is now {new[key]}"
        for key in old
        if key not in NOT_ARCHITECTURE and _as_stored(old[key]) != _as_stored(new[key])
    }
    if misfits := [change for key, change in changes.items() if key not in changeable]:
        allowed = f" Only {', '.join(changeable)} may change." if changeable else ""
        raise UserError(
            f"init_from {stored.origin} does not fit this model: {'; '.join(misfits)}.\n"
            f"Leave these keys out, and model.preset too.{allowed}"
        )


def _as_stored(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def with_model(config: Any, network: Family, settings: Section) -> Any:
    """Put the network's settings in `config`: as a typed section, or for `denoise` as keys with `family`."""
    settings = network.spelt_out(settings)
    keys = {"family": family_name(network), **settings.model_dump(mode="json")}
    return config.model_copy(update={"model": settings if config.family else keys})


def inherited_from_base(config: Any, base: StoredModel, changed_defaults: Sections) -> Sections:
    """The sections that a run inherits from its base.

    The base's encoders may move, but its objective stays.
    """
    inherited = base.usage.model_dump()
    if base.lacks_vae and config.vae:
        inherited["vae"] = {}
    for name, section in inherited.items():
        if section is not None:
            section |= {
                key: value for key, value in (changed_defaults.get(name) or {}).items() if key in section
            }
        elif given_keys(config, name):
            raise UserError(f"The base has no {name}, so that section does not apply. Remove it.")
    if "path" in given_keys(config, "vae"):
        inherited["vae"]["subfolder"] = None
    trained_for = base.usage.objective.kind
    if (kind := given_keys(config, "objective").get("kind", trained_for)) != trained_for:
        raise UserError(f"objective.kind is {kind}, but the base was trained for {trained_for}.")
    return inherited


def inherited_by_new_run(config: Any, network: Family, stored: StoredModel | None) -> Sections:
    """The sections that a run of all weights inherits.

    Another encoder or objective starts from its defaults.
    """
    inherited = stored.usage.model_dump() if stored else {}
    if stored and stored.usage.vae and not hasattr(config, "vae"):
        raise UserError(
            f"init_from {stored.origin} holds a {stored.network.class_name} for latents, "
            f"and the {config.recipe} recipe trains on pixels."
        )
    if "path" in given_keys(config, "vae"):
        inherited["vae"] = None
    if inherited.get("text_encoder") and "path" in given_keys(config, "text_encoder"):
        inherited["text_encoder"] = {"max_length": inherited["text_encoder"]["max_length"]}
    trained_for = stored.usage.objective.kind if stored else None
    kind = given_keys(config, "objective").get("kind") or trained_for or network.default_objective
    defaults = network.default_sections(kind)
    if kind != trained_for:
        inherited["objective"] = {"kind": kind, **defaults.get("objective", {})}
    if kind != trained_for or inherited["sample"]["solver"] == "lcm":  # Training undoes a distillation.
        kept = stored.usage.sample.model_dump(include={"prompts", "image_size"}) if stored else {}
        inherited["sample"] = {**defaults.get("sample", {}), **kept}
    return inherited


def with_usage(config: Any, inherited: Sections) -> Any:
    """`config` with the user's keys laid over the `inherited` ones.

    A section that neither has is unchanged.
    """
    sections = {
        name: {**(inherited.get(name) or {}), **given_keys(config, name)}
        for name in Usage.model_fields
        if hasattr(config, name) and (inherited.get(name) is not None or given_keys(config, name))
    }
    if (size := config.data.image_size) and "image_size" not in given_keys(config, "sample"):
        sections["sample"] = {**sections.get("sample", {}), "image_size": size}
    usage = validate(Usage, sections)
    # A model that was trained at another size than its network's own goes on at that size.
    size = size or (inherited.get("sample") or {}).get("image_size")
    changes = {name: getattr(usage, name) for name in sections}
    return config.model_copy(update=changes | {"data": config.data.model_copy(update={"image_size": size})})
