"""Stand-ins for vLLM 0.35 and SGLang 1.0.1, after their sources' flags, requests, streams and counts.

`stand_in.py serve MODEL ...` is vLLM, and `stand_in.py --model-path MODEL ...` is SGLang. The model is a
formula. Flags that start with `--test-` are not theirs. It imports little, so that it starts at once.
"""

import argparse
import json
import math
import os
import random
import subprocess
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

LETTERS, EOS, VOCABULARY = range(97, 123), 257, 260
TIE_AT = 5  # the place in an output of the faults that change a token


def logprobs(ids, tie=False):
    """Letters, in an order that the context decides. After 51 tokens, EOS comes first."""
    order = list(LETTERS)
    random.Random(sum(ids[-3:]) + len(ids)).shuffle(order)
    order.insert(0 if len(ids) == 51 else len(order), EOS)
    logits = [-0.8 * rank for rank in range(len(order))]
    logits[1] = -0.01 if tie else logits[1]
    total = math.log(sum(map(math.exp, logits)))
    return {token: logit - total for token, logit in zip(order, logits, strict=True)}


def agrees(length):
    """Whether a draft for this position of the context is right."""
    return length % 5 != 0 and length % 7 != 0


def decode(prompt, limit, stops, depth=0, lookup=False, choose=lambda ids: next(iter(logprobs(ids)))):
    """Yields each pass's tokens, and how many it drafted and accepted. A last draft is counted whole."""
    ids = list(prompt)
    while len(ids) - len(prompt) < limit:
        drafted = 0 if len(ids) == len(prompt) or (lookup and len(ids) % 3 == 0) else depth
        accepted = next((each for each in range(drafted) if not agrees(len(ids) + each)), drafted)
        before = len(ids)
        for _ in range(min(accepted + 1, limit - len(ids) + len(prompt))):
            ids.append(choose(ids))
            if ids[-1] in stops:
                yield ids[before:], drafted, accepted
                return
        yield ids[before:], drafted, accepted


def read_flags():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    valued, switches = ["--host", "--dtype", "--test-journal", "--test-lock"], []
    if is_vllm := sys.argv[1] == "serve":
        parser.add_argument("model", nargs=2)
        valued += ["--max-model-len", "--max-num-seqs", "--speculative-config", "--generation-config"]
        valued += ["--per-request-spec-decode-metrics", "--tensor-parallel-size"]
        switches += ["--no-enable-prefix-caching", "--enable-per-request-metrics"]
    else:
        valued += [
            "--model-path",
            "--context-length",
            "--max-running-requests",
            "--sampling-defaults",
            "--tp-size",
        ]
        names = "algorithm draft-model-path num-steps eagle-topk num-draft-tokens ngram-max-bfs-breadth"
        valued += [f"--speculative-{name}" for name in names.split()]
        switches += ["--disable-radix-cache", "--incremental-streaming-output", "--enable-metrics"]
    for flag in valued:
        parser.add_argument(flag)
    for flag in switches:
        parser.add_argument(flag, action="store_true")
    parser.add_argument("--port", type=int)
    parser.add_argument("--test-merge", type=int, default=1, help="passes in a chunk")
    parser.add_argument("--test-pass-s", type=float, default=0.001)
    parser.add_argument("--test-fault", default="", help="of a server that has a draft model")
    flags = parser.parse_args()
    if is_vllm:
        config = json.loads(flags.speculative_config or "{}")
        flags.depth, flags.method = config.get("num_speculative_tokens", 0), config.get("method")
    else:
        flags.depth, flags.method = (
            int(flags.speculative_num_draft_tokens or 1) - 1,
            flags.speculative_algorithm,
        )
    flags.is_vllm, flags.tie = is_vllm, flags.test_fault == "tie"
    flags.fault = flags.test_fault if flags.method in ("draft_model", "STANDALONE") else ""
    if flags.fault == "rewritten":
        flags.speculative_num_steps = "1"
    return flags


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    lock, live, requests = threading.Lock(), 0, 0

    def log_message(self, *_):
        pass

    def answer(self, status, content):
        data = (content if isinstance(content, str) else json.dumps(content)).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def write(self, text):
        data = text.encode()
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def event(self, content):
        self.write(f"data: {json.dumps(content, ensure_ascii=False)}\n\n")

    def is_allowed(self):
        key = os.environ.get("VLLM_API_KEY")
        if key and self.path.startswith("/v1") and self.headers["Authorization"] != f"Bearer {key}":
            return self.answer(401, {"error": "Unauthorized"})
        return True

    def do_GET(self):
        if self.is_allowed():
            page = self.pages().get(self.path)
            self.answer(404, {"detail": "Not Found"}) if page is None else self.answer(200, page)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path != self.route:
            return self.answer(404, {"detail": "Not Found"})
        if not self.is_allowed():
            return None
        self.prompt, self.limit, self.options = self.unpack(body)
        with self.lock:
            Handler.live, Handler.requests = Handler.live + 1, Handler.requests + 1
            self.fault = FLAGS.fault if Handler.requests > 2 or FLAGS.fault == "plain" else ""
            self.options["live"] = Handler.live
        note(request=body, live=self.options.pop("live"), paused=paused_servers())
        if self.fault == "refusal" or max(self.prompt) >= VOCABULARY:
            self.answer(400, {"error": {"message": "Token id is out of vocabulary", "code": 400}})
        elif not body.get("stream"):
            self.leave()
            self.answer(200, self.scores(body))
        else:
            self.send_response(200)
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
            with suppress(ConnectionError):
                self.stream(body)
                self.write("data: [DONE]\n\n")
                self.write("")
        return None

    def leave(self):
        with self.lock:
            Handler.live -= 1

    def choose(self, ids):
        row, options = self.row(ids), self.options
        if self.fault in ("tie", "wrong") and len(ids) - len(self.prompt) == TIE_AT:
            return list(row)[1 if self.fault == "tie" else 4]
        if not (temperature := options["temperature"] * (2 if self.fault == "hot" else 1)):
            return next(iter(row))
        top_k = 0 if self.fault == "unfiltered" else options["top_k"]
        tokens = list(row)[: top_k if top_k > 0 else None]
        weights = [math.exp(row[token] / temperature) for token in tokens]
        seed = options.get("seed") or options.get("sampling_seed")
        return random.Random(f"{seed} {len(ids)}").choices(tokens, weights)[0]

    def row(self, ids):
        return logprobs(ids, FLAGS.tie)

    def top(self, ids, count):
        return dict(list(self.row(ids).items())[:count])

    def chunks(self):
        """The new tokens and the finish reason of each. Notes the steps and the times as it goes."""
        stops = [] if self.options["ignore_eos"] else [EOS, *self.options["stop_token_ids"]]
        depth, lookup = FLAGS.depth * (self.fault != "plain"), FLAGS.method == "ngram"
        passes = list(decode(self.prompt, self.limit, stops, depth, lookup, self.choose))
        self.steps, held, self.began = [(d, a) for _, d, a in passes if d], [], time.perf_counter()
        for index, (tokens, _, _) in enumerate(passes):
            time.sleep(FLAGS.test_pass_s)
            self.last = time.perf_counter()
            self.first = self.first if index else self.last
            if index == 2 and self.go_wrong():
                return
            held += tokens
            if index == len(passes) - 1:
                self.leave()
                yield held, "stop" if held[-1] in stops else "length"
            elif (index + 1) % FLAGS.test_merge == 0:
                yield held, None
                held = []

    def go_wrong(self):
        if self.fault in ("death", "hang"):
            print(f"RuntimeError: the engine's last words {os.environ.get('VLLM_API_KEY', '')}", flush=True)
            note(stuck=True)
        if self.fault == "death":
            os._exit(3)
        while self.fault == "hang":
            self.write(": ping\n\n")
            time.sleep(0.05)
        if self.fault == "error":
            self.fail("The engine failed on this request")
        return self.fault in ("error", "cut")


class VLLM(Handler):
    route = "/v1/completions"

    def pages(self):
        metrics = "vllm:spec_decode_num_drafts_total 0.0\n" * bool(FLAGS.depth)
        models = {"data": [{"id": FLAGS.model[1]}]}
        return {"/health": "", "/version": {"version": "0.35.0"}, "/metrics": metrics, "/v1/models": models}

    def unpack(self, body):
        return body["prompt"], body["max_tokens"], dict(body)

    def fail(self, message):
        self.event({"error": {"message": message, "type": "InternalServerError", "code": 500}})

    def stream(self, body):
        count, finish = 0, None
        for tokens, finish in self.chunks():
            count += len(tokens)
            ids = tokens if body.get("return_token_ids") else None
            self.event(
                {"choices": [{"text": "\N{LINE SEPARATOR}", "token_ids": ids, "finish_reason": finish}]}
            )
        if not (finish and body["stream_options"]["include_usage"]):
            return
        metrics = {}
        if FLAGS.enable_per_request_metrics:
            metrics["generation_time_ms"] = 1000 * (self.last - self.first)
        if FLAGS.per_request_spec_decode_metrics and FLAGS.depth:
            drafted, accepted = ([step[side] for step in self.steps] for side in (0, 1))
            metrics["speculative_decoding"] = {
                "num_spec_steps": len(self.steps),
                "num_spec_tokens": FLAGS.depth,
                "num_draft_tokens": sum(drafted),
                "num_accepted_draft_tokens": sum(accepted),
                "per_step_drafted": drafted,
                "per_step_accepted": accepted,
            }
        self.event(
            {"choices": [], "usage": {"completion_tokens": count}} | ({"metrics": metrics} if metrics else {})
        )

    def scores(self, body):
        top, ids = self.top(self.prompt, body["logprobs"]), self.prompt
        choice = {
            "logprobs": {"top_logprobs": [{f"token_id:{token}": value for token, value in top.items()}]}
        }
        if count := body.get("prompt_logprobs"):
            rows = (
                {ids[at]: self.row(ids[:at]).get(ids[at], -50), **self.top(ids[:at], count)}
                for at in range(1, len(ids))
            )
            choice["prompt_logprobs"] = [None, *({k: {"logprob": v} for k, v in row.items()} for row in rows)]
        return {"choices": [choice]}


class SGLang(Handler):
    route = "/generate"

    def pages(self):
        info = {k: int(v) if str(v).isdecimal() else v for k, v in vars(FLAGS).items()}
        return {"/ready": "", "/server_info": info | {"version": "1.0.1"}}

    def unpack(self, body):
        return body["input_ids"], body["sampling_params"]["max_new_tokens"], dict(body["sampling_params"])

    def fail(self, message):
        finish = {"type": "abort", "message": message, "status_code": 500}
        self.event({"output_ids": [], "meta_info": {"finish_reason": finish, "completion_tokens": 0}})

    def stream(self, body):
        ids = []
        for tokens, finish in self.chunks():
            ids += tokens
            meta = {"completion_tokens": len(ids), "finish_reason": finish and {"type": finish}}
            if finish:
                meta["e2e_latency"] = self.last - self.began
            if finish and FLAGS.enable_metrics:
                meta["first_token_latency"] = self.first - self.began
            if finish and self.steps:
                meta["spec_verify_ct"] = len(self.steps)
                meta["spec_num_proposed_drafts"] = len(self.steps) * FLAGS.depth
                meta["spec_num_correct_drafts"] = sum(accepted for _, accepted in self.steps)
            self.event(
                {"output_ids": tokens if FLAGS.incremental_streaming_output else ids, "meta_info": meta}
            )

    def scores(self, body):
        def row(end):
            return [
                [value, token, None]
                for token, value in self.top(self.prompt[:end], body["top_logprobs_num"]).items()
            ]

        given = [None, *map(row, range(body["logprob_start_len"] + 1, len(self.prompt)))]
        return {"meta_info": {"input_top_logprobs": given, "output_top_logprobs": [row(len(self.prompt))]}}


def note(**entry):
    if FLAGS.test_journal:
        with Path(FLAGS.test_journal).open("a") as file:
            file.write(json.dumps({"pid": os.getpid(), "method": FLAGS.method, **entry}) + "\n")


def paused_servers():
    """For each other server of this test that is alive, whether it is stopped. Only Linux tells."""
    lines = Path(FLAGS.test_journal).read_text().splitlines() if FLAGS.test_journal else []
    states = []
    for pid in {json.loads(line)["pid"] for line in lines if '"argv"' in line} - {os.getpid()}:
        with suppress(OSError):
            states.append(any(is_stopped(pid) or time.sleep(0.01) for _ in range(100)))
    return states


def is_stopped(pid):
    """It stops only once it next gets a core."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "T"


def serve():
    # As a server's workers may, it leaves the process group and ignores SIGTERM.
    worker = subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 600"], start_new_session=True)
    note(argv=sys.argv[1:], worker=worker.pid)
    if FLAGS.test_lock:  # a device that holds one server
        import fcntl

        fcntl.flock(os.open(FLAGS.test_lock, os.O_CREAT), fcntl.LOCK_EX | fcntl.LOCK_NB)
    if FLAGS.fault == "no_start":
        sys.exit("ValueError: the drafter has an unknown architecture")
    if FLAGS.fault == "never_ready":
        print("Loading the weights", flush=True)
        time.sleep(600)
    ThreadingHTTPServer.request_queue_size = 64
    ThreadingHTTPServer((FLAGS.host, FLAGS.port), VLLM if FLAGS.is_vllm else SGLang).serve_forever()


if __name__ == "__main__":
    FLAGS = read_flags()
    serve()
