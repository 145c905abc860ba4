"""Embeddings, reranking and classification, in the shapes of OpenAI, vLLM, Cohere and Jina, and then in TEI's."""

from baton_api.dialects.openai.errors import error_response
from baton_api.dialects.pooling import classify, embeddings, rerank, tei
from baton_api.dialects.tgi.generate import error_response as tei_error_response
from baton_api.http.exchange import Dialect, Route

DIALECT = Dialect(
    [
        Route("POST", "/v1/embeddings", embeddings.create, embeddings.EmbeddingsBody),
        *(Route("POST", path, rerank.rerank, rerank.RerankBody) for path in ("/rerank", "/v1/rerank")),
        Route("POST", "/v2/rerank", rerank.rerank_v2, rerank.RerankBody),
        *(Route("POST", path, rerank.score, rerank.ScoreBody) for path in ("/score", "/v1/score")),
        *(Route("POST", path, classify.create, classify.ClassifyBody) for path in ("/classify", "/v1/classify")),
    ],
    error_response,
)
TEI_DIALECT = Dialect(
    [
        Route("POST", "/embed", tei.embed, tei.TeiEmbedBody),
        Route("POST", "/predict", tei.predict, tei.TeiPredictBody),
        *(
            Route("POST", path, tei.rerank, tei.TeiRerankBody, if_body_has="texts")
            for path in ("/rerank", "/v1/rerank")
        ),
    ],
    tei_error_response,
)
