"""Templates in the common styles. `«` and `»` enclose what must be labelled, and are taken out."""

CHATML_WITH_TOOLS = """
{%- if tools %}<|im_start|>system
Tools:
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}<|im_end|>
{% endif %}
{%- for message in messages %}
{%- if message.role == 'assistant' %}<|im_start|>assistant
«{{ message.content or '' }}
{%- for call in message.tool_calls or [] %}<call>{{ call.function | tojson }}</call>
{%- endfor %}<|im_end|>»
{% elif message.role == 'tool' %}<|im_start|>user
<result>{{ message.content }}</result><|im_end|>
{% else %}<|im_start|>{{ message.role }}
{{ message.content }}<|im_end|>
{% endif %}{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""

HEADERS = """{{ bos_token }}{% for m in messages %}<|head|>{{ m['role'] }}<|/head|>

{% if m.role == 'assistant' %}«{{ m.content | trim }}<|eot|>»{% else %}{{ m.content | trim }}<|eot|>
{%- endif %}{% endfor %}{% if add_generation_prompt %}<|head|>assistant<|/head|>

{% endif %}"""

# The system prompt goes into the last question, so no conversation's text starts with its start's.
INSTRUCTIONS = """
{%- set system = messages[0].content if messages[0].role == 'system' %}
{%- set turns = messages[1:] if system else messages %}{{ bos_token }}
{%- for m in turns %}
{%- if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('Roles must alternate!') }}
{%- elif m.role == 'user' %}[INST] {% if system and loop.revindex <= 2 %}{{ system }}

{% endif %}{{ m.content }} [/INST]
{%- else %} «{{ m.content }}{{ eos_token }}»{% endif %}{% endfor %}"""

# Only the last turn keeps its thoughts, and has a block for them even without any.
THINKING = """
{%- for m in messages %}<|im_start|>{{ m.role }}
{% if m.role == 'assistant' %}«{% if loop.last %}<think>
{{ m.reasoning_content }}
</think>

{% endif %}{{ m.content.split('</think>')[-1].lstrip() }}<|im_end|>»
{% else %}{{ m.content }}<|im_end|>
{% endif %}{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""

# It has no generation prompt and no end mark.
PLAIN = """{% for m in messages %}{% if m.role == 'assistant' %}### Response:
«{{ m.content }}»

{% else %}### Instruction:
{{ m.content }}

{% endif %}{% endfor %}"""

FINAL_EOS = """{% for m in messages %}<|{{ 'model' if m.role == 'assistant' else m.role }}|>
{% if m.role == 'assistant' %}«{{ m.content }}<|end|>»{% else %}{{ m.content }}<|end|>{% endif %}

{% endfor %}{% if add_generation_prompt %}<|model|>
{% else %}{{ eos_token }}{% endif %}"""

DATED = "{{ strftime_now('%d %b %Y') }} {{ mood }}\n" + HEADERS

# It says each turn twice, so only marks can tell.
MARKED = """{% for m in messages %}({{ m.content }}) {{ m.role }}:
{% if m.role == 'assistant' %}{% generation -%} «{{ m.content }}<|im_end|>»{%- endgeneration %}
{% else %}{{ m.content }}{% endif %}{{ '\\n' }}{% endfor %}"""

# An end mark and the mark that ends the text start alike, and nothing lies between marks.
TIGHT = """{% for m in messages %}<|{{ m.role }}|>
{%- if m.role == 'assistant' %}«{{ m.content }}<|end|>»{% else %}{{ m.content }}<|end|>{% endif %}
{%- endfor %}{{ '<|assistant|>' if add_generation_prompt else '<|endoftext|>' }}"""

# Turns end in three ways, and a result must follow a call.
CHANNELS = """{% for m in messages %}<|start|>{{ m.role }}
{%- if m.tool_calls %}« to={{ m.tool_calls | tojson }}<|call|>»
{%- elif m.role == 'assistant' %}«<|final|>{{ m.content }}
{{- '<|return|>' if loop.last else '<|end|>' }}»
{%- elif m.role == 'tool' and not loop.previtem.tool_calls %}{{ raise_exception('No call') }}
{%- else %}<|message|>{{ m.content }}<|end|>{% endif %}
{%- endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"""

STYLES = {
    "tight": TIGHT,
    "channels": CHANNELS,
    "chatml": CHATML_WITH_TOOLS,
    "headers": HEADERS,
    "instructions": INSTRUCTIONS,
    "thinking": THINKING,
    "plain": PLAIN,
    "final eos": FINAL_EOS,
    "dated": DATED,
    "marked": MARKED,
}


def unmarked(template):
    return template.replace("«", "{{ '' }}").replace("»", "{{ '' }}")
