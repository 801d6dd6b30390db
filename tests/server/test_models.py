import shutil

import openai
import pytest
from tiny import chat

import tutelage
from tutelage.feedback.promotions import Promotions


def answer(server, model):
    return server.client.chat.completions.create(model=model, messages=chat("Hi"), max_tokens=6, temperature=0)


def test_each_model_answers_under_its_name_and_a_typo_is_a_404(serve, tiny, tmp_path):
    folders = [shutil.copytree(tiny(), tmp_path / "hr/sft"), shutil.copytree(tiny("qwen3"), tmp_path / "shop/sft")]
    server, names = serve(folders), ["hr/sft", "shop/sft"]
    assert [model.id for model in server.client.models.list()] == names
    alone = [tutelage.load(folder).chat("Hi", max_tokens=6, temperature=0) for folder in folders]
    assert [answer(server, name).choices[0].message.content for name in names] == alone != alone[::-1]
    assert [answer(server, name).model for name in ("", str(folders[1]))] == names
    for call in lambda: answer(server, "sft"), lambda: server.client.models.retrieve("sft"):
        with pytest.raises(openai.NotFoundError, match="It has hr/sft, shop/sft") as refusal:
            call()
        assert refusal.value.code == "model_not_found"


def test_a_typo_is_a_404_under_compare(serve, tiny):
    server = serve(compare=str(tiny("qwen3")))
    assert answer(server, tiny("qwen3").name).model == tiny("qwen3").name
    with pytest.raises(openai.NotFoundError):
        answer(server, "gpt-4")


def test_a_promotion_replaces_one_model_and_keeps_its_name_working(serve, tiny):
    first, old, new = tiny(), tiny("qwen3"), tiny(max_position_embeddings=1024, num_hidden_layers=1)
    server = serve([first, old])
    Promotions(server.models.workspace).promote(str(old), str(new))
    for each in server, serve([first, old]):
        assert [answer(each, model.name).model for model in (first, old, new)] == [first.name, new.name, new.name]


def test_a_server_starts_with_no_model(serve):
    server = serve([])
    assert (server.client.models.list().data, server.http.get("/metrics").status_code) == ([], 200)
    with pytest.raises(openai.NotFoundError, match="none yet"):
        answer(server, "")
    entry = server.http.post("/v1/feedback", json={"messages": chat("Hi", "Hello"), "rating": "up"}).json()
    assert server.http.delete(f"/v1/feedback/{entry['id']}").json()["deleted"]


def test_models_that_cannot_be_told_apart_are_refused(tiny, tmp_path):
    with pytest.raises(tutelage.UserError, match="Two of the models"):
        tutelage.serve([tiny(), tiny()], port=0, workspace=tmp_path)
    with pytest.raises(tutelage.UserError, match="Name the first"):
        tutelage.serve(compare=str(tiny()), port=0, workspace=tmp_path)
