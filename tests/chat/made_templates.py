"""Small templates, one for each class of call format. Those that are inferred have markers that no model uses."""


def template(calls, *, answer="{{ m.content }}", thought="<|mull|>{{ m.reasoning_content }}<|/mull|>", cue=""):
    """`calls` writes `m.tool_calls`."""
    return (
        "{{ tools | tojson }}{% for m in messages %}<|who|>{{ m.role }}"
        "{% if m.role != 'assistant' %}:{{ m.content }}{% else %}"
        f"{{% if m.reasoning_content %}}{thought}{{% endif %}}"
        f"{{% if m.content %}}{answer}{{% endif %}}{{% if m.tool_calls %}}{calls}{{% endif %}}"
        "{% endif %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|who|>assistant" + cue + "{% endif %}"
    )


def each_call(body, separator=""):
    return (
        "{% for c in m.tool_calls %}{% set name, arguments = c.function.name, c.function.arguments %}"
        f"{body}{{% if not loop.last %}}{separator}{{% endif %}}{{% endfor %}}"
    )


def each_argument(body):
    return f"{{% for key, value in arguments.items() %}}{body}{{% endfor %}}"


JSON = "{{ arguments | tojson }}"
BARE = "{{ value if value is string else value | tojson }}"
KIND = "{{ 'string' if value is string else 'other' }}"
M3 = "]<]minimax[>["
NESTED = (
    "{% macro tags(value) %}{% if value is mapping %}{% for key, part in value.items() %}"
    f"{M3}<{{{{ key }}}}>{{{{ tags(part) }}}}{M3}</{{{{ key }}}}>{{% endfor %}}"
    "{% elif value is string %}{{ value }}{% elif value is sequence %}{% for part in value %}"
    f"{M3}<item>{{{{ tags(part) }}}}{M3}</item>{{% endfor %}}"
    "{% else %}{{ value | tojson }}{% endif %}{% endmacro %}"
)
NEXT = "<|eom|><|start|>assistant"

# Each has the name of its format, and its source.
MADE = {
    "an object for each call": (
        "json",
        template(each_call('<act>{"tool": "{{ name }}", "input": ' + JSON + "}</act>")),
    ),
    "an indented list with ids": (
        "json-list",
        template(
            "Doing:["
            + each_call("{{ {'n': c.id, 'name': name, 'arguments': arguments} | tojson(indent=2) }}", ",")
            + "]",
            answer="<say>{{ m.content }}</say>",
        ),
    ),
    "the name as a key": ("json-list", template("<do>[" + each_call("{{ {name: arguments} | tojson }}", ", ") + "]")),
    "a name, an id and JSON": (
        "named-json",
        template(
            each_call("[RUN]{{ name }}[TICKET]{{ c.id }}[WITH]" + JSON),
            thought="[IDEA]{{ m.reasoning_content }}[/IDEA]",
        ),
    ),
    "numbered calls in a section": (
        "named-json",
        template(
            "<|runs|>" + each_call("<|run|>f.{{ name }}#{{ loop.index }}<|in|>" + JSON + "<|ran|>") + "</runs>",
            cue="<|mull|>",
        ),
    ),
    "tags that give the type": (
        "tagged",
        template(
            each_call(
                '<use tool="{{ name }}">'
                + each_argument('<set key="{{ key }}" as="' + KIND + '">' + BARE + "</set>")
                + "</use>"
            )
        ),
    ),
    "tags around Python and CDATA": (
        "tagged",
        template(
            each_call(
                "<use>{{ name }}"
                + each_argument(
                    "<key>{{ key }}</key><val>"
                    "{{ '<![CDATA[' + value + ']]>' if value is string and '<' in value else value }}</val>"
                )
                + "</use>"
            )
        ),
    ),
    "Python": (
        "python",
        template(
            "<code>["
            + each_call(
                "{{ name }}("
                + each_argument("{{ key }}={{ ([value] | string)[1:-1] }}{{ ', ' if not loop.last }}")
                + ")",
                ", ",
            )
            + "]</code>"
        ),
    ),
    "nested tags": (
        "minimax-m3",
        NESTED
        + template(
            f"{M3}<tool_call>"
            + each_call(M3 + '<invoke name="{{ name }}">{{ tags(arguments) }}' + M3 + "</invoke>")
            + f"{M3}</tool_call>"
        ),
    ),
    "messages to recipients": (
        "muse",
        template(
            each_call(
                ' to={{ name }}<|message|><atem:function_calls><atem:invoke name="{{ name }}">'
                + each_argument('<atem:parameter name="{{ key }}">' + BARE + "</atem:parameter>")
                + "</atem:invoke></atem:function_calls>",
                NEXT,
            ),
            answer=" to=user<|message|>{{ m.content }}",
            thought=" to=self<|message|>{{ m.reasoning_content }}" + NEXT,
        ),
    ),
    "parts for recipients": (
        "functionary",
        template(each_call(">>>{{ name }}\n" + JSON), answer=">>>all\n{{ m.content }}", thought="", cue=">>>"),
    ),
    "tools but no calls": ("lfm2", template("") + '{# "List of tools: [" #}'),
    "calls but no tools": (
        "named-json",
        template(each_call("<run>{{ name }}<with>" + JSON + "</run>")).replace("{{ tools | tojson }}", ""),
    ),
}
