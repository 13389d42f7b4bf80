"""Where a provider's key is looked for."""

from tests.support.mock_provider import KEY, MockProvider


def test_our_variable_comes_first_then_the_key_file_then_the_makers_variable(world):
    with MockProvider() as provider:

        def key_sent(**variables):
            world.run("llm-test", env=provider.env(provider="anthropic") | variables)
            return provider.calls[-1].headers["x-api-key"]

        assert key_sent() == KEY
        (world.data / "local").mkdir(parents=True, exist_ok=True)
        (world.data / "local" / "llm.key").write_text("saved\n", "utf-16")  # as PowerShell does
        assert key_sent() == "saved"
        assert key_sent(AI_MEMORY_LLM_API_KEY="ours") == "ours"
