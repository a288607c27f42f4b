from .checkpoints.ownership import enable as enable
from .config import AwqExtConfig as AwqExtConfig
from .config import Fp4ExtConfig as Fp4ExtConfig
from .config import Fp8ExtConfig as Fp8ExtConfig
from .config import HqqExtConfig as HqqExtConfig
from .config import TrellisExtConfig as TrellisExtConfig
from .config import W8A8ExtConfig as W8A8ExtConfig
from .config.serving import config_from_options as config_from_options
from .decode.fp8_cache import Fp8Cache as Fp8Cache
from .model.backends import BackendError as BackendError
from .model.backends import set_backend as set_backend
from .model.report import Summary as Summary
from .tools.convert import convert as convert
from .tools.quantize import quantize as quantize
from .tools.summary import summary as summary
from .utils.errors import CheckpointError as CheckpointError

__version__: str
