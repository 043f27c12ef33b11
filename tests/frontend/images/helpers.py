import numpy as np

from shoal import SamplingParams
from shoal.frontend.chat.request import ChatRequest


def request_of(chat, *messages, **settings):
    [reply] = chat.open_replies(ChatRequest.read(messages), SamplingParams(**settings))
    return reply.answer.request


def pixels_of(image):
    return np.frombuffer(image.pixels, np.uint8).reshape(image.height, image.width, 3)
