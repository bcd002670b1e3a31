"""``--expect match``: cells as a gate for a patch, a nightly or a commit. No bug excuses one, and no fix helps it."""

from __future__ import annotations

from ..catalogue.prediction import explanation
from ..core.cell import Cell
from ..core.errors import BadInput, CannotRun
from ..core.outcome import Attempt, Outcome, Prediction, Verdict
from . import support
from .cell_experiments import Prepare
from .prover import Prover

# What a rank raises when a module that the stack imports only on first use is broken.
_IMPORT_ERRORS = ("ImportError", "ModuleNotFoundError", "SyntaxError", "IndentationError", "TabError")


class Gate(Prover):
    """Raises ``CannotRun`` wherever the stack fails before a cell can say anything about distributed training."""

    def predict(self, cell: Cell) -> Prediction:
        # A framework that does not import has no version either, and must not pass for one that is too old.
        self.launcher.preload(filter(self.launcher.environment.version, support.packages(cell)))
        try:
            known = super().predict(cell)
        except BadInput as error:
            if "Traceback" not in str(error):  # the factory is misnamed or malformed, on any stack
                raise
            raise CannotRun(str(error)) from None
        return known if known.verdict is Verdict.UNSUPPORTED else Prediction(Verdict.MATCH)

    def prove(self, cell: Cell, prepare: Prepare | None = None) -> Outcome:
        environment, prediction = self.launcher.environment, self.predict(cell)
        where = environment.backend, environment.device
        if prediction.verdict is Verdict.UNSUPPORTED:
            return Outcome(cell, prediction, Attempt(Verdict.UNSUPPORTED, prediction.reason), *where)
        attempt = self.attempt(cell, prepare=prepare)
        if attempt.verdict is Verdict.MATCH:
            return Outcome(cell, prediction, attempt, *where)
        if attempt.failures and (first := attempt.failures[0]).type in _IMPORT_ERRORS:
            raise CannotRun(f"a part of the stack does not import. Repair it. The error:\n{first.traceback}")
        bug = explanation(attempt, cell, self.traits(cell), environment)
        seen = f"{attempt.verdict} ({bug})" if bug else attempt.verdict
        return Outcome(cell, prediction, attempt, *where, bug, surprise=f"expected match, got {seen}")
