"""`for_diffusers`, and the choice that each call makes between the engine and diffusers' own code."""

import inspect
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...errors import InputError, TiledVAEWarning, check_choice
from ...tiling.settings import Tiling
from ..families.ltx.graphs import without_noise
from ..modules import uncompiled
from ..sources.source import needs_gradient
from ..video_vae import KERNEL_SETTINGS, VideoVAE
from . import calls
from .changes import change_in
from .classes import pristine, stock_class
from .lora import without_peft_model
from .offloading import bring_to_device, execution_device, stored_tensors
from .sharing import sharing_copy, stop_sharing
from .snapshot import Snapshot, UnknownBuildError, layout_of, snapshot
from .training import OriginalInBackward, Readable, trained_weights

_METHODS = "encode", "_encode", "decode", "_decode"
_COMMON_KEYWORDS = "temb", "causal"  # every class takes these here, whether or not it does in diffusers
_TRAINED = "its weights require a gradient"
_FREEZE = "Unless you are training them, call it under torch.no_grad(), or call vae.requires_grad_(False) first."
_in_original_code = ContextVar("in_original_code", default=False)


def for_diffusers(vae: Any, tiling: Tiling | None = None, kernels: str = "auto") -> Any:
    """Return a VAE of the same class that encodes and decodes in tiles, as in `pipe.vae = for_diffusers(pipe.vae)`.

    It shares its weights' memory with `vae`, which keeps its behaviour and may be dropped.
    """
    check_choice("kernels", kernels, KERNEL_SETTINGS)
    vae = without_peft_model(uncompiled(vae))
    stock = stock_class(vae)
    execution_device(vae)  # this refuses a VAE that has no weights
    is_changed = change_in(vae, "encode") or change_in(vae, "decode")
    layout = layout_of(vae, pristine(vae).state_dict() if is_changed else stored_tensors(vae))

    tiled = sharing_copy(vae)
    tiled.layout = layout
    tiled.tiling = tiling
    tiled.kernels = kernels
    tiled._tiled_state = _State()
    for name in _METHODS:
        if hasattr(stock, name):
            setattr(tiled, name, _TiledMethod(tiled, name, _replacement(tiled, name)))
    return tiled


def as_video_vae(vae: Any, verb: str, with_statistics: bool = True) -> VideoVAE:
    """Return a `VideoVAE` as it is, or one that can "encode" or "decode" for a result of `for_diffusers`."""
    if isinstance(vae, VideoVAE):
        return vae
    vae = uncompiled(vae)
    if not hasattr(vae, "_tiled_state"):
        raise InputError(f"The VAE is a {type(vae).__name__}.", "Give what load or for_diffusers returns.")
    if change := change_in(vae, verb):
        raise InputError(f"This VAE cannot {verb} a file in tiles, because {change}.", f"Use its own {verb}.")
    bring_to_device(vae)
    return snapshot(vae, verb, with_statistics)


@dataclass
class _State:
    """What the methods of one VAE remember between calls."""

    shares_weights: bool = True
    warnings: set[str] = field(default_factory=set)  # those that have been issued


def _own_the_weights(vae: Any) -> None:
    """Stop sharing the weights with the original, before they are trained."""
    if vae._tiled_state.shares_weights:
        for layer in vae.modules():
            stop_sharing(layer)
        vae._tiled_state.shares_weights = False


def _replacement(vae: Any, name: str) -> Callable[..., Any] | None:
    """Return what the user has put in the place of a method on this one VAE, unless it is only the compiled method."""
    found = vars(vae).get(name)
    while hasattr(found, "_torchdynamo_orig_callable"):
        found = found._torchdynamo_orig_callable  # type: ignore[union-attr]
    if isinstance(found, _TiledMethod):
        return found.replacement
    is_the_method = inspect.ismethod(found) and found.__func__ is getattr(type(vae), name, None)
    return None if is_the_method else found


@dataclass(eq=False, repr=False)
class _TiledMethod:
    """Stands in for one method on one VAE. It is an object, so that a copy or a pickle of the VAE has its own."""

    vae: Any
    name: str
    replacement: Callable[..., Any] | None

    def __post_init__(self) -> None:
        self.__name__ = self.name  # decorators and profilers read it

    @property
    def verb(self) -> str:
        return self.name.lstrip("_")

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(getattr(stock_class(self.vae), self.name).__get__(self.vae))

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling():
            return _call_outside_the_graph(self, *arguments, **keywords)
        if _in_original_code.get():  # diffusers' `decode` is calling `_decode`
            return self._original(*arguments, **keywords)

        engine = self._engine()
        if isinstance(engine, str):
            return self._hand_over(engine, arguments, keywords)
        values, options = self._parsed(arguments, keywords)
        if reason := calls.unsupported_argument(engine.layout, values, options):
            return self._hand_over(reason, arguments, keywords)

        def on_the_engine(values: Tensor) -> Tensor:
            if self.verb == "encode":
                return calls.moments(self.vae, engine, values)
            return calls.sample(self.vae, engine, values, options)

        def in_diffusers(values: Tensor) -> Tensor:
            _own_the_weights(self.vae)
            return _tensor_in(self._original(values, **options))

        weights = trained_weights(self.vae, self.verb)
        if not weights:
            return self._result(on_the_engine(values), options)
        draws_noise = engine.layout.takes_noise or engine.layout != without_noise(engine.layout)
        if self.vae.training or needs_gradient(values) or draws_noise:
            return self._hand_over(_TRAINED, arguments, keywords)
        self._warn_once(f"A backward pass will run diffusers' own code, because {_TRAINED}. {_FREEZE}", stacklevel=3)
        result = OriginalInBackward.apply(on_the_engine, in_diffusers, values, *weights)
        return self._result(result.as_subclass(Readable), options)

    def _engine(self) -> Snapshot | str:
        """Return the engine for the VAE as it is now, or a clause that says why it would not give the same result."""
        inner = f"_{self.verb}"
        if self.replacement or (self.name != inner and _replacement(self.vae, inner)):
            return f"its {self.name if self.replacement else inner} has been replaced"
        if change := change_in(self.vae, self.verb):
            return change
        bring_to_device(self.vae)
        try:
            return snapshot(self.vae, self.verb, with_statistics=False)
        except UnknownBuildError:
            return "its weights no longer have the shapes of a released model"

    def _parsed(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Tensor, dict[str, Any]]:
        """Return the input of a call, and its other arguments by name with their defaults."""
        signature = self.__signature__
        extra = {key: keywords[key] for key in _COMMON_KEYWORDS if key in keywords and key not in signature.parameters}
        given = signature.bind_partial(*arguments, **{key: keywords[key] for key in keywords if key not in extra})
        given.apply_defaults()
        values = given.arguments.pop(next(iter(signature.parameters)), None)
        if not isinstance(values, Tensor):
            raise InputError(f"{self.name} got a {type(values).__name__}.", "Give it a tensor [B, C, F, H, W].")
        return values, given.arguments | extra

    def _result(self, tensor: Tensor, options: dict[str, Any]) -> Any:
        """Wrap moments or pixels as diffusers' method does. One without `return_dict` gives the bare tensor."""
        from diffusers.models.autoencoders.vae import DecoderOutput, DiagonalGaussianDistribution
        from diffusers.models.modeling_outputs import AutoencoderKLOutput

        if "return_dict" not in options:
            return tensor
        if self.verb == "decode":
            return DecoderOutput(sample=tensor) if options["return_dict"] else (tensor,)
        distribution = DiagonalGaussianDistribution(tensor)
        return AutoencoderKLOutput(latent_dist=distribution) if options["return_dict"] else (distribution,)

    def _hand_over(self, reason: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Run diffusers' code for this call, and say why."""
        text = f"This VAE runs diffusers' own code, without the memory limit, because {reason}."
        self._warn_once(f"{text} {_FREEZE}" if reason == _TRAINED else text, stacklevel=4)
        if trained_weights(self.vae, self.verb):
            _own_the_weights(self.vae)
        return self._original(*arguments, **keywords)

    def _original(self, *arguments: Any, **keywords: Any) -> Any:
        method = self.replacement or getattr(type(self.vae), self.name).__get__(self.vae)
        token = _in_original_code.set(True)
        try:
            return method(*arguments, **keywords)
        finally:
            _in_original_code.reset(token)

    def _warn_once(self, text: str, stacklevel: int) -> None:
        if text not in self.vae._tiled_state.warnings:
            warnings.warn(text, TiledVAEWarning, stacklevel=stacklevel)
            self.vae._tiled_state.warnings.add(text)


def _call_outside_the_graph(method: _TiledMethod, *arguments: Any, **keywords: Any) -> Any:
    """With fullgraph=True, torch's error shows the line that it cannot compile, so that line names the remedy."""
    uncompiled_call = torch.compiler.disable(method.__call__)  # a tiled VAE needs torch.compile's fullgraph=False
    return uncompiled_call(*arguments, **keywords)


def _tensor_in(result: Any) -> Tensor:
    """Return the moments or the pixels in what one of diffusers' methods has returned."""
    first = result if isinstance(result, Tensor) else result[0]
    return first if isinstance(first, Tensor) else first.parameters
