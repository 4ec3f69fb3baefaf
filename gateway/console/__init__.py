"""The operator console, and the codec endpoint that shares its session."""

from fastapi import APIRouter

from . import codec, conversation, overview, request_pages, rules, sign_in

router = APIRouter(include_in_schema=False)
for module in (sign_in, overview, request_pages, conversation, rules, codec):
    router.include_router(module.router)
