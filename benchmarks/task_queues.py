"""The Dramatiq and Celery baselines, on Redis. Each task runs SET NX and the signed POST, and stores no result."""

import os
import threading
from http.client import HTTPConnection

import dramatiq
from celery import Celery
from dramatiq.brokers.redis import RedisBroker
from dramatiq.middleware import Retries
from payloads import HOST, build_signed_request
from redis import Redis

REDIS_URL = os.environ["BENCH_REDIS"]
_redis = Redis.from_url(REDIS_URL)
_thread_local = threading.local()


def send_webhook(key: str, payload: dict) -> None:
    if not _redis.set(key, "sent", nx=True, ex=3600):
        return
    # `http.client` on a keep-alive connection is the fastest blocking HTTP client.
    if not hasattr(_thread_local, "connection"):
        _thread_local.connection = HTTPConnection(HOST, int(os.environ["BENCH_HTTP_PORT"]), timeout=15)
    _thread_local.connection.request("POST", "/hook", *build_signed_request(key, payload))
    _thread_local.connection.getresponse().read()


broker = RedisBroker(url=REDIS_URL, middleware=[Retries()])
dramatiq.set_broker(broker)
dramatiq_actor = dramatiq.actor(send_webhook)

celery_app = Celery(broker=REDIS_URL)
celery_app.conf.update(task_ignore_result=True, worker_prefetch_multiplier=128, broker_connection_retry_on_startup=True)
celery_task = celery_app.task(send_webhook, name="send_webhook")

ENQUEUE_FUNCTIONS = {"Dramatiq": dramatiq_actor.send, "Celery": celery_task.delay}
