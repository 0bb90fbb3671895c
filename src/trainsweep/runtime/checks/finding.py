"""The outcomes of a check other than agreement."""


class Differs(Exception):
    """The case does not train as the baseline does. The message says how, and the usual remedy."""


class CannotTell(Exception):
    """The check could not decide. The message completes 'It could not be checked: ...'."""
