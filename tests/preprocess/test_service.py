"""A real preprocess worker for a text model, with no API before it."""

from tokenizers import Regex, Tokenizer, models, normalizers

from baton_shared.messages.preprocess import Chat, Constraint, MediaPart, Prepare, Prepared, Text, TextPart, Turn
from baton_shared.messages.session import Cancel, Isolating
from baton_shared.messages.tenant import Tenant
from tests.support.lone_worker import lone_worker
from tests.support.tokenizer_folders import smollm_path

HUGE = "one, two, three. " * 60_000


async def test_the_worker_prepares_prompts_and_refuses_bad_ones_without_torch():
    async with lone_worker("preprocess", smollm_path()) as worker:
        prepared = await worker.ask(Prepare(1, Text("one, two"), describe_tokens=True))
        assert (prepared.token_strings, prepared.offsets) == (["one", ",", "Ġtwo"], [(0, 3), (3, 4), (4, 8)])

        picture = MediaPart("image", "data:,", "messages[0].content[1]")
        failure = await worker.ask(Prepare(2, Chat([Turn("user", [TextPart("What is it?"), picture])])))
        assert (failure.status, failure.param) == (400, picture.where) and "no image input" in failure.message
        assert (await worker.ask(Prepare(3, Text("a" * 9_000_000)))).code == "context_length_exceeded"
        for given in (Text(HUGE), Chat([Turn("user", [TextPart(HUGE)])])):
            failure = await worker.ask(Prepare(3, given, max_model_len=8192))
            assert "maximum context length is 8192 tokens" in failure.message and "at least" in failure.message
        sparse = Text(" " * 600_000)
        count = len((await worker.ask(Prepare(3, sparse))).prompt.token_ids)
        assert len((await worker.ask(Prepare(3, sparse, max_model_len=count))).prompt.token_ids) == count

        # An isolated request is announced, and its isolation ends even if it is refused.
        assert await worker.ask(Prepare(4, Chat([]), isolate=True)) == Isolating(4)
        assert await worker.next() == Isolating(None)
        assert (await worker.next()).param == "messages"


async def test_huge_prompts_hold_up_no_small_one_look_like_no_stall_and_can_be_cancelled():
    async with lone_worker("preprocess", smollm_path(), BATON_STALL_TIMEOUT="2") as worker:
        for number in range(1, 7):
            worker.link.send(Prepare(number, Text(HUGE)))
        worker.link.send(Cancel([2, 3, 4, 5]))
        worker.link.send(Prepare(7, Text("hi")))
        answers = [await worker.next(Prepared) for _ in range(3)]
        assert [answer.id for answer in answers] == [7, 1, 6]


async def test_a_request_of_many_prompts_takes_turns_with_others():
    async with lone_worker("preprocess", smollm_path()) as worker:
        for number in range(40):
            worker.link.send(Prepare(number, Text(HUGE[:40_000]), tenant=Tenant(1)))
        worker.link.send(Prepare(40, Text("hi"), tenant=Tenant(2)))
        answers = [(await worker.next(Prepared)).id for _ in range(20)]
        assert 40 in answers


async def test_grammars_that_are_slow_to_check_hold_up_no_plain_prompt():
    async with lone_worker("preprocess", smollm_path()) as worker:
        for number in range(4):
            ambiguous = Constraint("grammar", f"start: e\ne: e e | /[a-z {number}]/", "guided_grammar")
            worker.link.send(Prepare(number, Text("hi"), constraint=ambiguous))
        worker.link.send(Prepare(4, Text("hi")))
        assert (await worker.next(Prepared)).id == 4
        worker.link.send(Cancel([0, 1, 2, 3]))


async def test_text_is_bounded_by_its_tokens_wherever_it_stands():
    emoji = "\N{PARROT}" * 400_000
    async with lone_worker("preprocess", smollm_path()) as worker:
        chat = Chat([Turn("assistant", [TextPart(emoji)]), Turn("user", [TextPart("Go on.")])])
        for request in (Prepare(1, chat, max_model_len=8192), Prepare(2, Text("a1" * 2_000_000), describe_tokens=True)):
            failure = await worker.ask(request)
            assert failure.code == "context_length_exceeded" and "more than" in failure.message


async def test_a_text_on_which_the_tokenizer_panics_is_answered(tmp_path):
    tokenizer = Tokenizer(models.BPE({"a": 0, "b": 1}, []))
    tokenizer.normalizer = normalizers.Replace(Regex("(a|aa)+$"), "")  # backtracks until the regex engine gives up
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    text = Text("a" * 60 + "b")
    async with lone_worker("preprocess", tmp_path, RUST_BACKTRACE="0") as worker:
        failure = await worker.ask(Prepare(1, text))
        assert failure.status == 500 and "PanicException" in failure.message
        assert await worker.ask(Prepare(2, text, isolate=True)) == Isolating(2)
        assert await worker.next() == Isolating(None) and (await worker.next()).status == 500
        assert (await worker.ask(Prepare(3, Text("ab")))).prompt.token_ids == [0, 1]
