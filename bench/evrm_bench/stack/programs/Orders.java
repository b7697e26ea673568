import com.sun.net.httpserver.HttpExchange;
import com.sun.net.httpserver.HttpServer;
import java.io.IOException;
import java.net.InetSocketAddress;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.Map;

/** Keeps a table of orders on the heap, and serves GET /NUMBER as JSON. Arguments: FILE PORT. */
public class Orders {
    private static final Map<Integer, String[]> orders = new HashMap<>();
    private static String[] columns;

    public static void main(String[] arguments) throws IOException {
        try (var lines = Files.newBufferedReader(Path.of(arguments[0]))) {
            columns = lines.readLine().split("\t");
            for (String line; (line = lines.readLine()) != null; ) {
                orders.put(orders.size(), line.split("\t"));
            }
        }
        // Headers and body are written apart, and the body would wait for a delayed ACK.
        System.setProperty("sun.net.httpserver.nodelay", "true");
        var address = new InetSocketAddress("127.0.0.1", Integer.parseInt(arguments[1]));
        var server = HttpServer.create(address, 0);
        server.createContext("/", Orders::serve);
        server.start();
    }

    private static void serve(HttpExchange exchange) throws IOException {
        String[] order = orders.get(Integer.valueOf(exchange.getRequestURI().getPath().substring(1)));
        var json = new StringBuilder();
        for (int n = 0; n < columns.length; n++) {
            json.append(n == 0 ? "{\"" : ",\"").append(columns[n]).append("\":").append(order[n]);
        }
        byte[] body = json.append('}').toString().getBytes(StandardCharsets.UTF_8);
        exchange.sendResponseHeaders(200, body.length);
        try (var out = exchange.getResponseBody()) {
            out.write(body);
        }
    }
}
