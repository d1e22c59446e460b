"""The tasks of `tool_calls`. A language model wrote them all, with their answers, before any prompt was tuned.

The two sets share no tool and no question.
"""

from typing import Any, NamedTuple

_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}


class Task(NamedTuple):
    question: str
    tool: str | None = None  # None if the question needs no call
    arguments: dict[str, Any] | None = None


class FollowUp(NamedTuple):
    """A result for the first task of a group, and a fact from it that the answer must hold."""

    result: str
    fact: str


class Group(NamedTuple):
    tools: list[dict[str, Any]]
    tasks: list[Task]
    follow_up: FollowUp
    system: str | None = None


def _tool(name: str, description: str, /, **parameters: tuple[Any, str]) -> dict[str, Any]:
    """Each parameter has a type, or a list of choices, and a description. One whose name ends in _ is optional."""
    properties = {
        key.rstrip("_"): ({"type": "string", "enum": kind} if isinstance(kind, list) else {"type": _TYPES[kind]})
        | {"description": text}
        for key, (kind, text) in parameters.items()
    }
    schema = {"type": "object", "properties": properties, "required": [key for key in parameters if key[-1] != "_"]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


# fmt: off
TUNING = [
    Group(
        [
            _tool("get_weather", "Get the current weather in a city", city=(str, "The city")),
            _tool("convert_currency", "Convert money at today's rate", amount=(float, "How much"),
                  source=(str, "Currency code to convert from"), target=(str, "Currency code to convert to")),
            _tool("find_hotels", "Search for hotels", city=(str, "The city"), nights=(int, "Number of nights")),
            _tool("flight_status", "Look up whether a flight is on time", flight=(str, "The flight number")),
        ],
        [
            Task("What is the weather like in Lisbon?", "get_weather", {"city": "Lisbon"}),
            Task("Do I need an umbrella in Glasgow right now?", "get_weather", {"city": "Glasgow"}),
            Task("Convert 250 USD to EUR.", "convert_currency", {"amount": 250, "source": "USD", "target": "EUR"}),
            Task("How much is 40 GBP in JPY?", "convert_currency", {"amount": 40, "source": "GBP", "target": "JPY"}),
            Task("Find me a hotel in Rome for 3 nights.", "find_hotels", {"city": "Rome", "nights": 3}),
            Task("I need somewhere to stay in Oslo for two nights.", "find_hotels", {"city": "Oslo", "nights": 2}),
            Task("Is flight BA117 on time?", "flight_status", {"flight": "BA117"}),
            Task("My sister is on LH454. Has it been delayed?", "flight_status", {"flight": "LH454"}),
            Task("Hello, how are you?"),
            Task("What is the capital of Canada?"),
            Task("Why does it rain?"),
            Task("Give me one tip for packing a suitcase."),
        ],
        FollowUp('{"temperature_c": 23, "sky": "clear"}', "23"),
    ),
    Group(
        [
            _tool("read_file", "Read a file", path=(str, "The file's path")),
            _tool("run_command", "Run a shell command", command=(str, "The command line")),
            _tool("search_code", "Search the project for a text", text=(str, "What to look for"),
                  folder_=(str, "Search only here")),
            _tool("delete_file", "Delete a file", path=(str, "The file's path")),
        ],
        [
            Task("Which port is set in config.yaml?", "read_file", {"path": "config.yaml"}),
            Task("Show me src/main.py.", "read_file", {"path": "src/main.py"}),
            Task("Run `make test`.", "run_command", {"command": "make test"}),
            Task("Please execute git status for me.", "run_command", {"command": "git status"}),
            Task("Where is parse_header used in the project?", "search_code", {"text": "parse_header"}),
            Task("Look for TODO in the folder lib.", "search_code", {"text": "TODO", "folder": "lib"}),
            Task("Remove the file old.log.", "delete_file", {"path": "old.log"}),
            Task("We no longer need tmp/cache.db, so get rid of it.", "delete_file", {"path": "tmp/cache.db"}),
            Task("What is the difference between a list and a tuple in Python?"),
            Task("Thanks, that was all."),
            Task("Explain what recursion means."),
            Task("What does HTML stand for?"),
        ],
        FollowUp("host: localhost\nport: 8431\n", "8431"),
        "You are a coding assistant. Be brief.",
    ),
    Group(
        [
            _tool("get_temperature", "Read the thermometer of a room", room=(str, "The room")),
            _tool("set_light", "Switch the light of a room", room=(str, "The room"),
                  state=(["on", "off"], "The new state")),
            _tool("set_timer", "Start a timer", minutes=(int, "Its length in minutes")),
            _tool("play_music", "Play music by an artist", artist=(str, "The artist")),
            _tool("lock_doors", "Lock all the doors of the house"),
        ],
        [
            Task("How warm is it in the attic?", "get_temperature", {"room": "attic"}),
            Task("Turn off the kitchen light.", "set_light", {"room": "kitchen", "state": "off"}),
            Task("It is too dark in the garage.", "set_light", {"room": "garage", "state": "on"}),
            Task("Set a timer for 12 minutes.", "set_timer", {"minutes": 12}),
            Task("Time half an hour for me.", "set_timer", {"minutes": 30}),
            Task("Play something by Miles Davis.", "play_music", {"artist": "Miles Davis"}),
            Task("I would like to hear Adele.", "play_music", {"artist": "Adele"}),
            Task("Lock up the house, please.", "lock_doors", {}),
            Task("Tell me a joke."),
            Task("Who invented the light bulb?"),
            Task("What is 7 times 8?"),
            Task("Write a two-line poem about the sea."),
        ],
        FollowUp("17.5 C", "17.5"),
    ),
]

HELD_OUT = [
    Group(
        [
            _tool("track_order", "Find out where an order is", order_id=(str, "The order's id")),
            _tool("check_stock", "Check how many of a product are in stock", product=(str, "The product's name")),
            _tool("add_to_cart", "Put a product in the cart", product=(str, "The product's name"),
                  quantity=(int, "How many")),
            _tool("cancel_order", "Cancel an order", order_id=(str, "The order's id"), reason_=(str, "Why")),
        ],
        [
            Task("Where is my order A1042?", "track_order", {"order_id": "A1042"}),
            Task("Order Z77 still has not arrived. Can you check on it?", "track_order", {"order_id": "Z77"}),
            Task("Is the Aero kettle in stock?", "check_stock", {"product": "Aero kettle"}),
            Task("How many units of the Nimbus tent are left?", "check_stock", {"product": "Nimbus tent"}),
            Task("Add 2 of the Luma lamp to my cart.", "add_to_cart", {"product": "Luma lamp", "quantity": 2}),
            Task("I'll take five of the Orbit mug.", "add_to_cart", {"product": "Orbit mug", "quantity": 5}),
            Task("Cancel order B2210.", "cancel_order", {"order_id": "B2210"}),
            Task("I changed my mind and don't want order C9 any more.", "cancel_order", {"order_id": "C9"}),
            Task("Good morning!"),
            Task("What does the word warranty mean?"),
            Task("Is wool warmer than cotton?"),
            Task("Suggest a birthday present for a gardener."),
        ],
        FollowUp('{"status": "in transit", "location": "Rotterdam"}', "Rotterdam"),
        "You help the customers of an online shop.",
    ),
    Group(
        [
            _tool("lookup_phone", "Look up a colleague's phone number", name=(str, "The colleague's name")),
            _tool("send_email", "Send an email", to=(str, "The address"), subject=(str, "The subject line")),
            _tool("book_room", "Book a meeting room", day=(["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"],
                  "The day"), people=(int, "How many will come")),
            _tool("count_unread", "Count the unread messages in the inbox"),
        ],
        [
            Task("What is Maria Lopez's phone number?", "lookup_phone", {"name": "Maria Lopez"}),
            Task("I have to call Tom Becker but lost his number.", "lookup_phone", {"name": "Tom Becker"}),
            Task("Email kim@example.org with the subject Budget.", "send_email",
                 {"to": "kim@example.org", "subject": "Budget"}),
            Task('Send a mail titled "Lunch plans" to raj@example.com.', "send_email",
                 {"to": "raj@example.com", "subject": "Lunch plans"}),
            Task("Book a room for 6 people on Thursday.", "book_room", {"day": "Thursday", "people": 6}),
            Task("Four of us need a place to meet on Monday.", "book_room", {"day": "Monday", "people": 4}),
            Task("How many unread messages do I have?", "count_unread", {}),
            Task("Is there anything new in my inbox?", "count_unread", {}),
            Task("How do you say thank you in French?"),
            Task("What makes a meeting productive?"),
            Task("Who wrote Pride and Prejudice?"),
            Task("Great, goodbye for now."),
        ],
        FollowUp("555-0142", "555-0142"),
    ),
    Group(
        [
            _tool("stock_price", "Get the latest price of a share", ticker=(str, "The ticker symbol")),
            _tool("restart_service", "Restart a service on the server", service=(str, "The service's name")),
            _tool("get_logs", "Fetch the last lines of a service's log", service=(str, "The service's name"),
                  lines=(int, "How many lines")),
            _tool("close_ticket", "Close a ticket in the tracker", number=(int, "The ticket's number")),
            _tool("ping_host", "Check whether a host is reachable", host=(str, "The host's name")),
        ],
        [
            Task("What is MSFT trading at?", "stock_price", {"ticker": "MSFT"}),
            Task("Restart nginx.", "restart_service", {"service": "nginx"}),
            Task("The redis service hangs and needs a restart.", "restart_service", {"service": "redis"}),
            Task("Show the last 50 log lines of postgres.", "get_logs", {"service": "postgres", "lines": 50}),
            Task("Close ticket 381.", "close_ticket", {"number": 381}),
            Task("Ticket 92 is fixed, so we can mark it as done.", "close_ticket", {"number": 92}),
            Task("Can we reach db.example.net?", "ping_host", {"host": "db.example.net"}),
            Task("Check if backup01 is up.", "ping_host", {"host": "backup01"}),
            Task("What is a firewall?"),
            Task("How many days are there in a leap year?"),
            Task("Name three planets."),
            Task("In one sentence, what is a dividend?"),
        ],
        FollowUp('{"price": 412.37, "currency": "USD"}', "412.37"),
    ),
]
