"""The keys that a study's JSON spells out even at their defaults: those of the first release.

Silos approve that JSON. A later key appears in it only where a study sets it, so a release that
adds one leaves approvals valid, and is understood by silos that have not upgraded. Never add to
these lists. They go by the class of the table or, for `[model]`, by its kind.
"""

_REGRESSION = "interactions ridge robust standardize initial"
_TARGET = "task positive classes"
_KEYS = {
    "Study": "purpose silos holdout features where model analyses training privacy schedule",
    "AnalysisSettings": "features training where privacy",
    "NamedAnalysis": "features training where",
    "Feature": "type levels merge missing knots grid",
    "Condition": "one_of none_of min max above below",
    "Training": "strategy rounds seed quorum deadline sample local_epochs batch_size learning_rate "
    "server_learning_rate momentum mu warm_start metric stop_at patience all_rows",
    "Privacy": "bounds trust protect clip",
    "Schedule": "cron interval timezone",
    "linear": f"{_REGRESSION} intercept",
    "logistic": f"{_REGRESSION} intercept positive",
    "poisson": f"{_REGRESSION} intercept offset exposure",
    "cox": f"{_REGRESSION} positive ties",
    "describe": "by",
    "survival": "positive by grid",
    "trees": f"{_TARGET} leaves depth min_leaf l2 pruning bins",
    "mlp": f"{_TARGET} hidden l2",
    "torch": f"{_TARGET} settings",
    "multitask": "smiles targets bits hidden",
    "next_word": "target words width personal",
    "custom": "settings",
}
SPELLED_OUT = {table: frozenset(keys.split()) for table, keys in _KEYS.items()}
