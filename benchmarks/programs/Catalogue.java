import com.sun.net.httpserver.HttpServer;
import java.net.InetSocketAddress;
import java.util.*;
import java.util.concurrent.*;

/** A service with a catalogue on its heap. Each request sorts a sample of it. */
public class Catalogue {
    public static void main(String[] arguments) throws Exception {
        List<String> items = new ArrayList<>();
        Random random = new Random(0);
        for (int i = 0; i < 500_000; i++) items.add(new UUID(random.nextLong(), i).toString());
        HttpServer server = HttpServer.create(new InetSocketAddress(80), 1000);
        server.createContext("/", exchange -> {
            TreeSet<String> sample = new TreeSet<>();
            ThreadLocalRandom.current().ints(8000, 0, items.size())
                .forEach(at -> sample.add(items.get(at).toUpperCase()));
            byte[] body = sample.first().getBytes();
            exchange.sendResponseHeaders(200, body.length);
            exchange.getResponseBody().write(body);
            exchange.close();
        });
        server.setExecutor(Executors.newFixedThreadPool(4));
        server.start();
    }
}
