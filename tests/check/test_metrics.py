"""Metrics that steer training and the frameworks' own warnings, on real ranks."""


def test_a_local_metric_and_a_frameworks_warning_are_told_and_change_no_verdict(check, forked, scripts):
    result = check(*forked, scripts / "plateau.py")
    assert (result.status, result.verdict, result.warned) == (0, "match", ["rank-local-metric"]), result.text
    assert "schedule.step" in result.line
    assert [line for line in result.not_checked if "warned" in line] == ["torch warned: Only rank 0 will save."]
    assert "without torch.compile" not in result.progress
