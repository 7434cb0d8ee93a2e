import pytest


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr("rubric_rm.clients.base.FIRST_BACKOFF_S", 0.001)
    for name in ("RUBRIC_RM_API_KEY", "OPENAI_API_KEY"):
        monkeypatch.delenv(name, raising=False)
