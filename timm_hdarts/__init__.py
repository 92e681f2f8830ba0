"""Multi-level differentiable architecture search. Importing the package registers its models with timm.

Searching, training and the other commands are functions in `timm_hdarts.api`.
"""

from timm_hdarts.backends.dispatch import use_backend
from timm_hdarts.data.image import load_image
from timm_hdarts.errors import FallbackError, GenotypeError, HdartsError, InputError, WeightsError
from timm_hdarts.genotype.loading import load_genotype
from timm_hdarts.genotype.schema import Genotype
from timm_hdarts.models.network import HdartsNet
from timm_hdarts.models.registry import register, register_builtin_models
from timm_hdarts.utils.logging import configure_logging

__version__ = "0.1.0"
__all__ = [
    "FallbackError",
    "Genotype",
    "GenotypeError",
    "HdartsError",
    "HdartsNet",
    "InputError",
    "WeightsError",
    "load_genotype",
    "load_image",
    "register",
    "use_backend",
]

configure_logging()
register_builtin_models()
