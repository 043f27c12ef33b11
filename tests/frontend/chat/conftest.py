import pytest

from shoal.config import EngineConfig
from shoal.frontend.chat.chat import Chat
from tests.frontend.chat.helpers import frontend_of


@pytest.fixture(scope="package")
def frontends(smollm_folder, tagged_folder):
    return {
        "tags as text": frontend_of(smollm_folder),
        "tags as tokens": frontend_of(tagged_folder),
    }


@pytest.fixture(scope="package")
def chat_with(frontends):
    return lambda template, kind="tags as text", **options: Chat(
        frontends[kind], EngineConfig(model="m", chat_template=template, **options)
    )
