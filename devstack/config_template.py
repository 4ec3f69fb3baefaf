"""The commented configuration that `agent-reach init` and `agent-reach dev` generate."""

from string import Template

from .keys import GeneratedKeys

_CONFIG_TEMPLATE = Template(
    """\
# Agent-Reach's configuration. After an edit, run `agent-reach check --config` on it.
#
# It contains secrets. Keep it out of version control, or move them to the environment.
# Any value can use "$${NAME}" or "$${NAME:-default}".

$servers

# Each is a list, so that a key can be rotated: the first is used, and all are accepted.
payload_keys: [$payload]  # encrypts stored data, which is unreadable without it
link_keys: [$link]  # signs reply URLs, approval links and decisions

# The clients that can submit requests. An agent sees only its own requests.
agents:
  my-agent:
    key: $agent

# Recipients and approvers. A person with an operator_key can view and resolve all requests.
people:
  me:
    operator_key: $operator
    addresses: {inbox: me}

channels:
  # A local file, which `agent-reach dev` shows on its terminal.
  inbox:
    type: capture

  # billing:
  #   type: webhook
  #   url: https://billing.example.com/hook
  #   secrets: ["$${BILLING_SECRET}"]  # echo "whsec_$$(openssl rand -base64 32)"
  #   rate: 50/s
  #   retry: [1s, 10s, 2m]

  # mail:
  #   type: email
  #   url: "$${SMTP_URL}"
  #   from: agent@example.com
  #   to: ops@example.com

# A request goes to the channel that it names, else by the first rule that matches, else to the default.
# rules:
#   - match: {intent: invoice}
#     channel: billing
default_channel: inbox

# Where requests that cannot be delivered are escalated to an operator.
escalation:
  channel: inbox
"""
)

_DEFAULT_SERVERS_YAML = """\
# These are the defaults. `agent-reach dev` runs both servers for you.
# temporal: {address: "127.0.0.1:7233", namespace: default}
# redis: {url: "redis://127.0.0.1:6379/0"}
# public_url: http://127.0.0.1:8080  # the gateway, as people and providers address it"""


def render_initial_config(keys: GeneratedKeys, servers_yaml: str = _DEFAULT_SERVERS_YAML) -> str:
    """Return the YAML text of a configuration with `keys`. `servers_yaml` sets the addresses of the servers."""
    return _CONFIG_TEMPLATE.substitute(vars(keys), servers=servers_yaml)
