"""Takes a GGUF file to a resident language model, and chats with it or serves it.

Once for each file, with tinygrad:

    header, support     read the file's header, and name all in it that cannot run
    rope, delta_rule    what tinygrad's model lacks
    feed_forward        what it does in more kernels than it needs
    model, sampling     the steps for a prompt and for a token
    conversion          freezes those, and saves them without the weights

At each start, without it:

    settings            what a file is prepared with
    prepared            finds what was saved, or has it made
    vocabulary          text to tokens and back, and the chat template
    engine, answers     tokens from the resident model, reusing prefixes; and text from those
    chat                the terminal
    openai, server      OpenAI's requests and replies, and HTTP
    command             the command line

docs/llm.md is the manual.
"""

import importlib.util

_NEEDED = "aiohttp", "gguf", "jinja2", "tokenizers"

if _missing := [name for name in _NEEDED if not importlib.util.find_spec(name)]:
    raise ImportError(f"uopd.llm needs {' and '.join(_missing)}; run: pip install 'uopd[llm]'")
