import static java.util.concurrent.TimeUnit.NANOSECONDS;

import module java.base;
import module java.net.http;

import java.net.http.HttpRequest.BodyPublishers;
import java.net.http.HttpResponse.BodyHandlers;

/** Serves one tenant's payouts, one at a time: claim, call the bank under a lease, complete. */
public class Worker {
    static {
        // Read once, when the client's classes load. Only the gateway may decide to send again.
        System.setProperty("jdk.httpclient.disableRetryConnect", "true");
        System.setProperty("jdk.httpclient.redirects.retrylimit", "1");
    }

    static final HttpClient HTTP = HttpClient.newBuilder().version(HttpClient.Version.HTTP_1_1).build();
    static final String GATEWAY = setting("COUNTERFOIL_URL");
    static final String TOKEN = setting("COUNTERFOIL_WORKER_TOKEN");
    static final String BANK = setting("BANK_URL");
    static final long PATIENCE_NS = 10_000_000_000L;

    static void main() throws InterruptedException {
        warmUpClient();
        log("started");
        while (true) {
            try {
                // Taken before the claim, so that our clock never runs out later than the database's.
                long askedAt = now();
                List<?> tasks = claim(askedAt + PATIENCE_NS);
                if (tasks.isEmpty()) {
                    Thread.sleep(100);
                } else {
                    Task task = new Task((Map<?, ?>) tasks.get(0), askedAt);
                    complete(task, perform(task));
                }
            } catch (IOException error) {
                // Whatever was claimed becomes unknown when its lease ends, and is looked up.
                log(error.getMessage());
                Thread.sleep(1000);
            }
        }
    }

    // The provider. Its answers are those of counterfoil.testing.FaultyProvider.

    record Work(HttpRequest request, Function<HttpResponse<String>, Outcome> reading) {}

    /** A fixed switch: nothing in a task names code to load. */
    static Work workFor(Task task) {
        return switch (task.text("type") + " " + task.text("kind")) {
            case "payout call" -> new Work(
                    post(BANK + "/payouts", task.fields().get("request"))
                            .header("Idempotency-Key", task.id())
                            .header("Deadline", task.text("deadline_at"))
                            .build(),
                    Worker::payoutAnswer);
            case "payout look_up" -> new Work(
                    HttpRequest.newBuilder(URI.create(BANK + "/payouts/" + task.id())).build(), Worker::lookUpAnswer);
            default -> throw new IllegalArgumentException("this worker has no code for the task");
        };
    }

    static Outcome payoutAnswer(HttpResponse<String> answer) {
        return switch (answer.statusCode()) {
            case 200 -> Outcome.applied(Json.readObject(answer.body()));
            case 202 -> Outcome.of("pending", "the bank has accepted it");
            case 402 -> Outcome.refused("declined", "the bank said no");
            // Only for a status that the provider documents as rejected before any processing.
            case 401, 429 -> Outcome.of("not_sent", "the bank answered " + answer.statusCode());
            default -> Outcome.of("unknown", "the bank answered " + answer.statusCode());
        };
    }

    static Outcome lookUpAnswer(HttpResponse<String> answer) {
        return switch (answer.statusCode()) {
            case 200 -> Outcome.applied(Json.readObject(answer.body()));
            case 202 -> Outcome.of("pending", "the bank has not finished it");
            case 402 -> Outcome.failed("returned", "the bank accepted it, and it failed");
            case 401, 429 -> Outcome.of("not_sent", "the bank answered " + answer.statusCode());
            // The bank's word holds for a request still on its way too, because of the Deadline header.
            case 404 -> Boolean.TRUE.equals(Json.readObject(answer.body()).get("confirmed"))
                    ? Outcome.of("not_applied", "")
                    : Outcome.of("indeterminate", "not found, but the bank does not confirm it");
            default -> Outcome.of("unknown", "the bank answered " + answer.statusCode());
        };
    }

    // The protocol, which is the same for every provider.

    record Task(Map<?, ?> fields, long askedAt) {
        String text(String name) {
            return (String) fields.get(name);
        }

        String id() {
            return text("id");
        }

        long nanoseconds(String name) {
            return ((BigDecimal) fields.get(name)).movePointRight(9).longValue();
        }
    }

    record Outcome(Map<String, Object> fields) {
        static Outcome applied(Map<?, ?> result) {
            return new Outcome(Map.of("outcome", "applied", "result", result));
        }

        static Outcome refused(String code, String reason) {
            return new Outcome(Map.of("outcome", "refused", "code", code, "reason", reason));
        }

        static Outcome failed(String code, String reason) {
            return new Outcome(Map.of("outcome", "failed", "code", code, "reason", reason));
        }

        static Outcome of(String outcome, String reason) {
            return new Outcome(Map.of("outcome", outcome, "reason", reason));
        }
    }

    /** A JVM's first request loads the HTTP client's classes. In a claim, that time would count against the lease. */
    static void warmUpClient() throws InterruptedException {
        var request = HttpRequest.newBuilder(URI.create(GATEWAY + "/healthz")).timeout(Duration.ofSeconds(10)).build();
        try {
            HTTP.send(request, BodyHandlers.ofString());
        } catch (IOException error) {
            log("no answer from the gateway: " + error);
        }
    }

    static List<?> claim(long until) throws IOException, InterruptedException {
        var answer = gateway("claim", Map.of("types", List.of("payout"), "limit", 1), until);
        if (answer.statusCode() == 401 || answer.statusCode() == 403) {
            exit("COUNTERFOIL_WORKER_TOKEN must be a key with the role worker");
        }
        if (answer.statusCode() != 200) {
            throw new IOException("the gateway answered a claim with " + answer.statusCode());
        }
        return (List<?>) Json.readObject(answer.body()).get("tasks");
    }

    /** What the provider's call and the heartbeats report to {@link #perform}. */
    sealed interface Event {
        record CallEnded() implements Event {}

        record HeartbeatAnswered(long sentAt, int status) implements Event {}
    }

    static Outcome perform(Task task) throws InterruptedException {
        long lease = task.nanoseconds("lease_s");
        long deadline = task.askedAt() + task.nanoseconds("deadline_s");
        long leaseEnd = task.askedAt() + lease;
        long nextHeartbeatAt = task.askedAt() + lease / 4;
        var events = new LinkedBlockingQueue<Event>();
        CompletableFuture<HttpResponse<String>> call = null;
        try {
            Work work = workFor(task);
            if (now() >= Math.min(deadline, leaseEnd)) {
                return Outcome.of("not_sent", "the deadline or the lease expired before the worker could start");
            }
            call = HTTP.sendAsync(work.request(), BodyHandlers.ofString());
            call.whenComplete((_, _) -> events.add(new Event.CallEnded()));
            while (true) {
                long stopAt = Math.min(deadline, leaseEnd);
                switch (events.poll(Math.min(nextHeartbeatAt, stopAt) - now(), NANOSECONDS)) {
                    case Event.CallEnded() -> {
                        return work.reading().apply(call.get());
                    }
                    case Event.HeartbeatAnswered(long sentAt, int status) -> {
                        if (status == 204) {
                            leaseEnd = Math.max(leaseEnd, sentAt + lease);
                        } else if (status == 409 && !call.isDone()) {
                            return givenUp(task, "a heartbeat was refused");
                        }
                    }
                    case null -> {
                        if (now() >= stopAt) {
                            return givenUp(task, stopAt == deadline ? "no answer in time" : "a heartbeat was overdue");
                        }
                        startHeartbeat(task, events);
                        nextHeartbeatAt = now() + lease / 4;
                    }
                }
            }
        } catch (ExecutionException error) {
            return givenUp(task, error.getCause().getClass().getSimpleName());
        } catch (RuntimeException error) {
            return givenUp(task, error.getClass().getSimpleName());
        } finally {
            if (call != null) {
                call.cancel(true); // closes the connection, if the call is still running
            }
        }
    }

    static Outcome givenUp(Task task, String why) {
        log(task.id() + " is unknown: " + why);
        return Outcome.of("unknown", why);
    }

    /** Heartbeats overlap: each may take a whole lease, so a slow response still counts and delays no other. */
    static void startHeartbeat(Task task, Queue<Event> events) {
        long sentAt = now();
        Thread.startVirtualThread(() -> {
            try {
                var body = Map.of("fence", task.fields().get("fence"));
                int status = report(task.id() + "/heartbeat", body, sentAt + task.nanoseconds("lease_s"));
                events.add(new Event.HeartbeatAnswered(sentAt, status));
            } catch (InterruptedException _) {
                Thread.currentThread().interrupt();
            }
        });
    }

    /** Its status, or 0 for no answer: the lease may still be live, and the next one may get through. */
    static int report(String path, Object body, long until) throws InterruptedException {
        try {
            return gateway(path, body, until).statusCode();
        } catch (IOException error) {
            return 0;
        }
    }

    static void complete(Task task, Outcome outcome) throws IOException, InterruptedException {
        var body = new LinkedHashMap<>(outcome.fields());
        body.put("fence", task.fields().get("fence"));
        // A known outcome is worth offering again for as long as the lease can last.
        long until = now() + task.nanoseconds("lease_s");
        int status = report(task.id() + "/complete", body, until);
        while ((status == 0 || status >= 500) && now() < until) {
            Thread.sleep(200);
            status = report(task.id() + "/complete", body, until);
        }
        if (status == 409) {
            log(task.id() + " is no longer ours, so nothing was recorded");
        } else if (status != 204) {
            throw new IOException("the gateway answered a completion with " + status);
        }
    }

    static HttpResponse<String> gateway(String path, Object body, long until) throws IOException, InterruptedException {
        var request = post(GATEWAY + "/v1/effects/" + path, body).header("Authorization", "Bearer " + TOKEN).build();
        var answer = HTTP.sendAsync(request, BodyHandlers.ofString());
        try {
            // A request's own timeout would stop counting at the answer's headers.
            return answer.get(until - now(), NANOSECONDS);
        } catch (ExecutionException | TimeoutException error) {
            throw new IOException("no answer from the gateway: " + error, error);
        } finally {
            answer.cancel(true);
        }
    }

    static HttpRequest.Builder post(String url, Object body) {
        return HttpRequest.newBuilder(URI.create(url))
                .header("Content-Type", "application/json")
                .POST(BodyPublishers.ofString(Json.write(body)));
    }

    static final long STARTED_AT = System.nanoTime();

    static long now() {
        return System.nanoTime() - STARTED_AT;
    }

    static String setting(String name) {
        String value = System.getenv().getOrDefault(name, "").strip();
        if (value.isEmpty()) {
            exit("set " + name);
        }
        return value.replaceFirst("/$", "");
    }

    static void log(String line) {
        System.err.println(line);
    }

    static void exit(String why) {
        log(why);
        System.exit(1);
    }

    /** The JDK has no JSON. Numbers are BigDecimal, so that no amount is rounded. */
    static final class Json {
        private static final Pattern TOKEN = Pattern.compile(
                "\\s*+([\\[\\]{}:,]|true|false|null|-?\\d[\\d.eE+-]*+|\"(?:[^\"\\\\]++|\\\\.)*+\")");
        private static final Pattern ESCAPE = Pattern.compile("\\\\(?:u(\\p{XDigit}{4})|([\"\\\\/bfnrt]))");
        private static final Pattern TO_ESCAPE = Pattern.compile("[\"\\\\\\x00-\\x1f\\p{Cs}]");

        private final Matcher tokens;

        private Json(String text) {
            tokens = TOKEN.matcher(text);
        }

        static Map<?, ?> readObject(String text) {
            Json reader = new Json(text);
            require(reader.take("{"));
            return reader.object();
        }

        static String write(Object value) {
            if (value instanceof Map<?, ?> map) {
                return map.entrySet().stream()
                        .map(field -> write(field.getKey()) + ":" + write(field.getValue()))
                        .collect(Collectors.joining(",", "{", "}"));
            }
            if (value instanceof List<?> list) {
                return list.stream().map(Json::write).collect(Collectors.joining(",", "[", "]"));
            }
            if (value instanceof String text) {
                Matcher special = TO_ESCAPE.matcher(text);
                return '"' + special.replaceAll(m -> "\\\\u%04x".formatted((int) m.group().charAt(0))) + '"';
            }
            return String.valueOf(value);
        }

        private Object value() {
            String token = peek();
            take(token);
            return switch (token.charAt(0)) {
                case '{' -> object();
                case '[' -> array();
                case '"' -> unescape(token.substring(1, token.length() - 1));
                case 't', 'f' -> Boolean.valueOf(token);
                case 'n' -> null;
                default -> new BigDecimal(token);
            };
        }

        private Map<String, Object> object() {
            var fields = new LinkedHashMap<String, Object>();
            while (!take("}")) {
                require(fields.isEmpty() || take(","));
                String name = (String) value();
                require(take(":"));
                fields.put(name, value());
            }
            return fields;
        }

        private List<Object> array() {
            var items = new ArrayList<>();
            while (!take("]")) {
                require(items.isEmpty() || take(","));
                items.add(value());
            }
            return items;
        }

        private static String unescape(String text) {
            return ESCAPE.matcher(text).replaceAll(m -> Matcher.quoteReplacement(String.valueOf(m.group(1) != null
                    ? (char) Integer.parseInt(m.group(1), 16)
                    : "\"\\/\b\f\n\r\t".charAt("\"\\/bfnrt".indexOf(m.group(2))))));
        }

        private String peek() {
            require(tokens.lookingAt());
            return tokens.group(1);
        }

        private boolean take(String token) {
            boolean next = peek().equals(token);
            if (next) {
                tokens.region(tokens.end(), tokens.regionEnd());
            }
            return next;
        }

        private static void require(boolean wellFormed) {
            if (!wellFormed) {
                throw new IllegalArgumentException("not a JSON object");
            }
        }
    }
}
