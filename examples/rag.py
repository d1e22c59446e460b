"""Answers a question from documents, with LangChain and three models on one port. It needs langchain-ollama.

llmsrv -hf HuggingFaceTB/SmolLM2-135M-Instruct -a chat \\
       -hf sentence-transformers/all-MiniLM-L6-v2 -a embedder \\
       -hf cross-encoder/ms-marco-MiniLM-L6-v2 -a reranker
"""

import sys

import httpx
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_ollama import ChatOllama, OllamaEmbeddings

URL = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8080"
QUESTION = "Which animal lives in the lighthouse?"
NOTES = [
    "The ferry to the island leaves at nine and at four.",
    "The lighthouse was built in 1871 and is painted red.",
    "A goat lives in the lighthouse with the keeper.",
    "Seals rest on the sandbank at low tide.",
    "The bakery by the harbour is closed on Mondays.",
]


def best_note(question, documents):
    body = {"model": "reranker", "query": question, "documents": [each.page_content for each in documents], "top_n": 1}
    (best,) = httpx.post(f"{URL}/v2/rerank", json=body, timeout=None).raise_for_status().json()["results"]
    return documents[best["index"]].page_content


store = InMemoryVectorStore.from_texts(NOTES, OllamaEmbeddings(model="embedder", base_url=URL))
note = best_note(QUESTION, store.similarity_search(QUESTION, k=3))
print("Found:", note)

prompt = ChatPromptTemplate([("user", "{note}\n\nAnswer from the text above. {question}")])
chat = ChatOllama(model="chat", base_url=URL, temperature=0, num_predict=24, validate_model_on_init=True)
print("Answer:", (prompt | chat | StrOutputParser()).invoke({"note": note, "question": QUESTION}))
