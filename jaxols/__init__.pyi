from . import plot as plot
from .diagnostics import Diagnostics as Diagnostics
from .diagnostics import diagnose as diagnose
from .estimators.batched import fit as fit
from .estimators.batched import fit_line as fit_line
from .estimators.fama_macbeth import FamaMacBeth as FamaMacBeth
from .estimators.fama_macbeth import fama_macbeth as fama_macbeth
from .estimators.groups import fit_groups as fit_groups
from .estimators.rolling import fit_rolling as fit_rolling
from .estimators.stream import Moments as Moments
from .frames import ols as ols
from .frames.results import Results as Results
from .inference.covariance import HAC as HAC
from .inference.covariance import Cluster as Cluster
from .inference.covariance import DriscollKraay as DriscollKraay
from .inference.multiple import adjust_pvalues as adjust_pvalues
from .result import Fit as Fit
from .solve.solution import Status as Status
from .verification import Verification as Verification
from .verification import loss as loss
from .verification import verify as verify

__version__: str
