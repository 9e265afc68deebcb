import java.net.HttpURLConnection;
import java.net.URI;

/** Prints the status of a GET. */
class Fetch {
    public static void main(String[] arguments) throws Exception {
        var connection = (HttpURLConnection) URI.create(arguments[0]).toURL().openConnection();
        System.out.println(connection.getResponseCode());
    }
}
