"""The Python names that the docs of 0.1.0 show still exist, at the same import paths."""

import ast
import inspect
import pkgutil

import pytest

CLIENT_METHODS = (
    "temporal(config,agent_id,retry_for) send(content,key) submit(request) saga(steps,key) send_many(messages,key)"
    " approve(content,key) ask(content,key) requires_approval(question) status(key,wait,until_closed)"
    " list(limit,cursor) items(key,status,limit,cursor) cancel(key) events(thread_id,after,wait) decide(key,action)"
    " call(method,body) close"
)
SENT_MEMBERS = "envelope_id duplicate count wait(timeout,until_closed)"
CONFORMANCE_MEMBERS = "settings(url) config secrets to garbage server_error throttled reads_retry_after"

# By path under `agent_reach`: a callable's parameters as `(a,b)`, then its members, each with its own parameters.
DOCUMENTED_API = {
    "Reach": f"(url,api_key,retry_for) {CLIENT_METHODS}",
    "AsyncReach": f"(url,api_key,retry_for) {CLIENT_METHODS}",
    "Sent": SENT_MEMBERS,
    "SentMany": f"batches {SENT_MEMBERS}",
    "Response": "status answer decision",
    "RequestView": "envelope_id status agent_id thread_id task_id priority channel closed reason attempts response"
    " answer decision help not_undone resend_of steps deliveries timeline items",
    "Event": "event_id type thread_id envelope_id task_id data channel verdict user time cursor",
    "Item": "envelope_id status channel detail duplicate",
    "ItemPage": "items cursor",
    "NotApproved": "code request",
    "core.errors.Unauthorized": "code",
    "core.delivery.Delivery": "id payload progress prompt to trusted_to",
    "core.delivery.Kind": "SENT PART RETRY THROTTLED REFUSED UNKNOWN",
    "core.delivery.Outcome": "(kind,code,detail,receipt,retry_after,progress)",
    "core.channel_settings.ChannelSettings": "type to rate recipient_rate concurrency timeout retry dedup_window"
    " safe_compensation poll_every",
    "core.config_file.load_client_config": "",
    "core.signing.new_secret": "",
    "channels.base.Channel": "Settings settings services send(delivery) available status(delivery,last)"
    " recall(delivery,sent) show_outcome(delivery,sent,text) receive(call) close many_recipients for_people"
    " is_shared(address) carries_links polls_for_verdict",
    "channels.base.ChannelServices": "http threads",
    "channels.chat.ChatChannel": "layout post",
    "channels.classify.classify": "",
    "channels.transport.HttpClient": "request(url,timeout,headers,body,json,form,params,guarded)"
    " reachable(url,timeout)",
    "channels.transport.TransportFault": "outcome",
    "text.message.read_message": "(delivery)",
    "text.message.MessageFault": "",
    "inbox.Inbox": "(store,name,sees_steps,log_successes) dependency receive(headers,body,undo)"
    " receive_async(headers,body,undo) small_device(window,memory_bytes,keep)",
    "inbox.Incoming": "message once(undo)",
    "inbox.Message": "id payload db agent_id envelope_id thread_id task_id sequence reply_url compensates prompt to"
    " event_type",
    "inbox.Reply": "json(data,status) status headers body",
    "inbox.SqlStore": "(keep)",
    "inbox.RedisStore": "(url,keys,window,lease)",
    "inbox.LayeredStore": "(sql,redis,window,memory_bytes)",
    "starter.tools.Tools": "(reach,wait) dispatch(function_call) adispatch(function_call)",
    "starter.tools.openai_functions": "",
    "starter.tools.turn": "(conversation)",
    "starter.langchain.gated": "(tools)",
    "starter.langchain.langchain_tools": "(tools,single_input)",
    "starter.child.ReachChild": "",
    "starter.child.ReachChildren": "(agent_id) activities",
    "starter.child.reach_child": "(until)",
    "starter.outbox.Outbox": "(agent_id) add(transaction,request) relay(reach,stop,poll) flush(reach) waiting parked"
    " retry discard",
    "starter.kafka.Record": "(topic,value,key)",
    "starter.kafka.consume_topic": "(reach,brokers,topic,group,options,stop)",
    "starter.kafka.transform": "(brokers,topic,process,group,transactional_id,options,stop)",
    "starter.redis_stream.consume_stream": "(reach,stream,group,stop)",
    "starter.contract.Receiver": "(url,secrets)",
    "starter.contract.verify": "(receiver)",
    "testing.receiver.Answer": "(status,json,headers,body,delay,hang,reset)",
    "testing.receiver.MockReceiver": "(secrets) url calls effects violations script respond release wait_for(timeout)",
    "testing.conformance.Conformance": f"{CONFORMANCE_MEMBERS} behave(provider,behaviour) sends(provider)",
    "testing.conformance.HttpConformance": f"{CONFORMANCE_MEMBERS} accepted refused over_quota preliminary",
    "testing.conformance.LocalConformance": "settings unfit kept(channel) break_store(channel) when_broken",
    "testing.conformance.open_channel": "(settings)",
    "testing.conformance.sample_delivery": "(payload)",
    "testing.conformance.attempt": "(channel,delivery)",
    "testing.fixtures": "receiver stack reach_config redis_server temporal_server",
    "testing.postgres.PostgresServer": "url",
    "testing.smtp.SmtpServer": "url",
    "testing.stack.Stack": "client",
}


def list_member_names(owner):
    """Return the names of the attributes of `owner`, with those that its methods assign on `self`."""
    names = set(dir(owner))
    for cls in getattr(owner, "__mro__", ()):
        if cls.__module__.startswith("agent_reach"):
            names.update(inspect.get_annotations(cls))
            for node in ast.walk(ast.parse(inspect.getsource(cls))):
                if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                    names.add(ast.unparse(node).removeprefix("self."))
    return names


@pytest.mark.parametrize("path", DOCUMENTED_API)
def test_documented_name_keeps_its_members_and_parameters(path):
    owner = pkgutil.resolve_name(f"agent_reach.{path}")
    assert owner.__name__.endswith(path.rpartition(".")[2])
    for member in DOCUMENTED_API[path].split():
        name, _, parameters = member.removesuffix(")").partition("(")
        assert not name or name in list_member_names(owner)
        if parameters:
            assert set(parameters.split(",")) <= set(
                inspect.signature(getattr(owner, name) if name else owner).parameters
            )
