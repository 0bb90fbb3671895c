"""`trainsweep doctor`."""


def doctor() -> None:
    """Check this machine for training, with a remedy for each finding."""
    from trainsweep.process.torch_facts import ask_torch
    from trainsweep.report import blocks
    from trainsweep.sensors.checkup import check_machine

    findings = check_machine(ask_torch())
    rows = [
        [f.topic, "check" if f.remedy else "ok", (f.text, f.remedy) if f.remedy else f.text]
        for f in findings
    ]
    count = sum(bool(finding.remedy) for finding in findings)
    last = f"{count} finding{'' if count == 1 else 's'} to check." if count else "Nothing to mend."
    blocks.show([blocks.Table(("Topic", "State", "Finding"), rows, (0, 1, 2)), last])
